//! Tests how the worker collects every kind of output.

use headroom_proto::reapi::{OutputSymlink, command::OutputDirectoryFormat};

use crate::harness::*;

fn links(list: &[OutputSymlink]) -> Vec<(&str, &str)> {
    list.iter().map(|link| (link.path.as_str(), link.target.as_str())).collect()
}

#[tokio::test]
async fn files_are_collected_from_either_list_even_after_a_failure() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let script = "test -d a/b -a ! -e a/b/plain -a ! -e dir || exit 9
                  echo p >a/b/plain; chmod 0 a/b/plain; echo x >../tool; chmod +x ../tool; echo o >old; mkdir dir; exit 1";
    let job = Job::sh(script).with(|job| {
        job.command.working_directory = "work".into();
        job.command.output_files = ["a/b/plain", "old"].map(String::from).into();
        job.command.output_directories = vec!["dir".into()];
    });
    let new = job.clone().outputs(&["../tool", "a/b/plain", "absent"]);
    for (job, expected, directories) in [
        (job, [("a/b/plain", false), ("old", false)], 1),
        (new, [("../tool", true), ("a/b/plain", false)], 0),
    ] {
        let result = client.run(&job).await.result.unwrap();
        let files: Vec<_> =
            result.output_files.iter().map(|file| (file.path.as_str(), file.is_executable)).collect();
        assert_eq!(
            (result.exit_code, &files[..], result.output_directories.len()),
            (1, &expected[..], directories)
        );
    }
    let large =
        client.succeed(&Job::sh("cp in out").file("in", blob(1, 9 << 20).1).outputs(&["out", "in"])).await;
    assert!(large.output_files.iter().all(|file| file.digest == Some(blob(1, 9 << 20).0.to_wire())));
}

#[tokio::test]
async fn directories_become_canonical_trees() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let script = "cd out; mkdir -p b/same a/same e; for d in a b; do echo in >$d/same/f; done; touch z Z _ é; ln -s /nowhere link; chmod 0 b";
    let job = Job::sh(script).dir("out").dir("empty").outputs(&["empty", "out"]);
    let result = client.succeed(&job).await;
    assert_eq!(client.get(result.output_directories[0].tree_digest.as_ref()).await, [0x0A, 0]);
    assert_eq!(result.output_symlinks, []);

    let tree =
        reapi::Tree::decode(&*client.get(result.output_directories[1].tree_digest.as_ref()).await).unwrap();
    let root = tree.root.unwrap();
    assert_eq!(root.files.iter().map(|file| file.name.as_str()).collect::<Vec<_>>(), ["Z", "_", "z", "é"]);
    assert_eq!((root.symlinks[0].target.as_str(), tree.children.len()), ("/nowhere", 3));
    let child = |node: &reapi::DirectoryNode| {
        tree.children
            .iter()
            .find(|child| node.digest == Some(client.function.digest(&child.encode_to_vec()).to_wire()))
            .unwrap()
    };
    let same = child(&child(&root.directories[1]).directories[0]);
    assert_eq!(client.text(same.files[0].digest.as_ref()).await, "in\n");

    let job = job.with(|job| job.command.set_output_directory_format(OutputDirectoryFormat::DirectoryOnly));
    let directory = client.succeed(&job).await.output_directories.remove(1);
    assert_eq!(client.get(directory.root_directory_digest.as_ref()).await, root.encode_to_vec());
    assert!(client.run(&job).await.cached_result);
}

#[tokio::test]
async fn symlinks_are_returned_and_never_followed() {
    let farm = Farm::up("");
    let client = farm.client().await;
    std::fs::create_dir(farm.path("outside")).unwrap();
    std::fs::write(farm.path("outside/secret"), "kept").unwrap();
    let job = Job::sh("ln -s ../dangling file; ln -s /tmp dir; rmdir parent; ln -s $T/outside parent");
    let result = client.succeed(&job.clone().outputs(&["dir", "file", "parent/secret"])).await;
    assert_eq!(links(&result.output_symlinks), [("dir", "/tmp"), ("file", "../dangling")]);
    assert_eq!(links(&result.output_file_symlinks), [("file", "../dangling")]);
    assert_eq!(links(&result.output_directory_symlinks), [("dir", "/tmp")]);
    assert!(result.output_files.is_empty() && farm.path("outside/secret").exists());

    let result = client
        .succeed(&job.with(|job| job.command.output_files = vec!["file".into(), "parent/x".into()]))
        .await;
    assert_eq!(
        (links(&result.output_file_symlinks), result.output_symlinks.len()),
        (vec![("file", "../dangling")], 0)
    );
}

#[tokio::test]
async fn outputs_that_cannot_be_returned_get_one_clear_error() {
    let farm = Farm::up("--max-size 4M");
    let client = farm.client().await;
    let making = |script: &str| Job::sh(&format!("mark runs; {script}")).outputs(&["out"]);
    let cases = [
        (making("mkfifo out"), "is not a file, a directory or a symlink"),
        (making("mkdir out; mkfifo out/pipe"), "\"pipe\" in an output directory"),
        (making(r"mkdir out; touch out/$(printf '\377')"), "not UTF-8"),
        (making(&format!("mkdir -p out/{}", "d/".repeat(200))), "128 levels"),
        (making("head -c 5000000 /dev/zero >out"), "--max-size"),
        (
            making("mkdir f").outputs(&[]).with(|job| job.command.output_files = vec!["f".into()]),
            "is not a file, as declared",
        ),
    ];
    for (job, phrase) in &cases {
        let response = client.run(job).await;
        assert_eq!(failure(&response).0, Code::FailedPrecondition, "{response:?}");
        assert_contains(failure(&response).1, &[phrase]);
    }
    assert_eq!(farm.marks("runs").len(), cases.len());
}

#[tokio::test]
async fn outputs_that_fit_the_store_only_apart_get_one_clear_error() {
    let farm = Farm::up("--max-size 8M");
    let job = Job::sh("head -c 5M /dev/urandom >a; head -c 5M /dev/urandom >b").outputs(&["a", "b"]);
    let response = farm.client().await.run(&job).await;
    assert_eq!(failure(&response).0, Code::FailedPrecondition);
    assert_contains(failure(&response).1, &["--max-size"]);
}

#[tokio::test]
async fn an_action_that_prints_too_much_is_stopped_and_the_head_and_tail_are_kept() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let script =
        "echo first; truncate -s 2G /proc/$$/fd/1; echo last >>/proc/$$/fd/1; echo done >&2; gate never";
    let response = client.run(&Job::sh(script)).await;
    assert_contains(failure(&response).1, &["printed over 1 GiB"]);
    let printed = client.text(response.result.unwrap().stdout_digest.as_ref()).await;
    assert!(
        printed.starts_with("first\n")
            && printed.ends_with("last\n")
            && printed.contains("[headroom left out 1.94 GiB")
    );
    assert_eq!(printed.len() >> 20, 64);
}

#[tokio::test]
async fn hashing_a_huge_output_does_not_keep_a_worker_from_stopping() {
    let farm = Farm::server("");
    let mut worker = farm.worker("worker", "").await;
    let _run =
        farm.client().await.start(&Job::sh("truncate -s 2T huge; mark made $$").outputs(&["huge"])).await;
    let pid = farm.wait_for_marks("made", 1).await.remove(0);
    until("the command has ended", async || !is_alive(&pid)).await;
    worker.signal(rustix::process::Signal::INT);
    assert!(worker.exit().await.success());
}

#[tokio::test]
async fn deleting_a_result_replaces_its_corrupt_output() {
    let farm = Farm::up("");
    let (client, job) = (farm.client().await, Job::sh("seq 100000 >out").outputs(&["out"]));
    let digest = client.succeed(&job).await.output_files.remove(0).digest;
    let original = client.get(digest.as_ref()).await;
    for file in files_under(&farm.path("data/blobs")) {
        std::fs::remove_file(&file).unwrap();
        std::fs::write(file, vec![0; original.len()]).unwrap();
    }
    output_of(&mut farm.command(&format!("cache delete {} --json", job.blobs(client.function).0)));
    client.succeed(&job).await;
    assert_eq!(client.get(digest.as_ref()).await, original);
}

//! Tests how the worker stages inputs, and protects them from the actions that use them.

use crate::harness::*;

const LISTING: &str = r"find . -mindepth 1 \( -type f -printf '%P %m ' -exec cat {} \; -printf '\n' \) -o -printf '%P %y %l\n' | sort";

#[tokio::test]
async fn each_action_sees_exactly_its_own_tree() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let leave_junk = "mkdir -p junk/deep; touch junk/deep/f a/stray 2>/dev/null; chmod 0 junk/deep junk";
    let base = Job::sh(&format!("{LISTING}; {leave_junk}"))
        .file("kept/1", "k")
        .file("kept/2", "k")
        .file("kept/3", "k");
    let trees = [
        (
            base.clone().file("a/f", "1").program("a/x", "1").dir("e").link("l", "../dangling"),
            "a d |a/f 644 1|a/x 755 1|e d |l l ../dangling",
        ),
        (
            base.clone().file("a/f/g", "2").file("a/x", "1").link("e", "/abs").dir("l"),
            "a d |a/f d |a/f/g 644 2|a/x 644 1|e l /abs|l d ",
        ),
        (
            base.clone().link("a", "nowhere").file("e", "").file("l/l", "3"),
            "a l nowhere|e 644 |l d |l/l 644 3",
        ),
    ];
    for (job, expected) in trees.iter().cycle().take(7) {
        let listing = stdout(&client.succeed(&job.clone().with(|job| job.action.do_not_cache = true)).await);
        let listing: Vec<_> = listing.lines().filter(|line| !line.starts_with("kept")).collect();
        assert_eq!(listing.join("|"), expected.trim_end());
    }
}

#[tokio::test]
async fn staging_leaves_unchanged_directories_alone() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let job = |source: &str| {
        let job = Job::sh("stat -c '%i %z' include include/0.h").file("main.cc", source);
        (0..20).fold(job, |job, number| job.file(&format!("include/{number}.h"), [number]))
    };
    let first = stdout(&client.succeed(&job("one")).await);
    client.succeed(&Job::sh("true").file("unrelated", "link step")).await;
    assert_eq!(stdout(&client.succeed(&job("two")).await), first);
}

#[tokio::test]
async fn an_action_that_changes_its_inputs_harms_no_later_one() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let with_inputs = |script: &str| {
        Job::sh(script).file("d/f", "good").file("d/g", "GOOD").with(|job| job.action.do_not_cache = true)
    };
    for tamper in [
        "chmod u+w d/f; printf evil >d/f; chmod u-w d/f",
        "chmod 777 d/f",
        "chmod u+w d/f; printf evil >d/f; rm d/f",
        "mv d/f d/h; mv d/g d/f; mv d/h d/g",
        "sed -i s/good/evil/ d/f",
        "mv d moved; chmod u+w moved/f; printf evil >moved/f; ln -s moved d",
        "rm -rf \"$PWD\"",
    ] {
        client.succeed(&with_inputs(tamper)).await;
        assert_eq!(
            stdout(&client.succeed(&with_inputs("cat d/f; stat -c ' %a' d/f; ls")).await),
            "good 644\nd",
            "{tamper}"
        );
    }
}

#[tokio::test]
async fn a_change_to_an_input_reaches_no_neighbour_and_no_later_action() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let reader =
        client.start(&Job::sh("mark reading; gate written; cat f; mark read").file("f", "good")).await;
    farm.wait_for_marks("reading", 1).await;
    // The script restores the file's size, mode and modification time.
    let forge = "cp -p f old; printf evil >f; touch -r old f; mark written; gate read; cat f";
    let writer = client.start(&Job::sh(forge).file("f", "good")).await;
    assert_eq!(stdout(&reader.succeed().await), "good");
    assert_eq!(stdout(&writer.succeed().await), "evil");
    assert_eq!(farm.marks("reading").len(), 1);
    for later in ["cat f", "cat ./f"] {
        assert_eq!(stdout(&client.succeed(&Job::sh(later).file("f", "good")).await), "good");
    }
}

#[tokio::test]
async fn an_action_with_no_sandbox_that_forges_the_workers_own_files_harms_no_later_one() {
    let farm = Farm::server("allow-unauthenticated = true");
    let _worker = farm.worker_from(unprivileged::headroom(&farm, &[]), "node", "").await;
    let client = farm.client().await;
    let reader = |name: &str| Job::sh(&format!("cat {name}")).file(name, "good").file("other", "");
    for (place, name) in [("headroom-inputs", "second"), ("headroom-work/roots", "first")] {
        assert_eq!(stdout(&client.succeed(&reader("first").arguments(&[place])).await), "good");
        // The script restores each file's size, mode and modification time. Its inputs differ enough from the
        // reader's that it gets another input root, and the reader's stays idle.
        let forge = format!(
            "for f in $(grep -rlx good $T/node/{place}); do
                cp -p $f old; chmod u+w $f; printf evil >$f; chmod --reference=old $f; touch -r old $f; rm -f old; echo forged
             done"
        );
        assert!(stdout(&client.succeed(&Job::sh(&forge)).await).contains("forged"));
        assert_eq!(stdout(&client.succeed(&reader(name)).await), "good", "{place}");
    }
}

#[tokio::test]
async fn one_file_may_appear_more_often_than_it_can_be_linked() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let digest = client.put("x").await;
    let file = |number: u32| reapi::FileNode {
        name: number.to_string(),
        digest: Some(digest.to_wire()),
        ..Default::default()
    };
    let root = client
        .put(
            reapi::Directory { files: (0..66_000).map(file).collect(), ..Default::default() }.encode_to_vec(),
        )
        .await;
    let job = Job::sh("mark runs; find . -type f -size 1c | wc -l")
        .with(|job| job.action.input_root_digest = Some(root.to_wire()));
    assert_eq!((stdout(&client.succeed(&job).await).as_str(), farm.marks("runs").len()), ("66000", 1));
}

#[tokio::test]
async fn the_cache_of_inputs_is_bounded_and_survives_being_cleaned() {
    let farm = Farm::up("--cache-size 2M");
    let client = farm.client().await;
    let job = |seed, size| {
        Job::sh("wc -c <input").file("input", blob(seed, size).1).with(|job| job.action.do_not_cache = true)
    };
    let work = farm.path("data/worker/headroom-work");
    for (seed, size) in (0..8).map(|seed| (seed, 600_000)).chain([(9, 5_000_000), (1, 600_000)]) {
        assert_eq!(stdout(&client.succeed(&job(seed, size)).await), size.to_string());
        let held: u64 =
            files_under(&work.join("blobs")).iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!(held <= 2 << 20, "{held}");
    }
    // The test deletes the worker's files, as a cleaner of old files in /tmp would.
    for path in files_under(&work) {
        std::fs::remove_file(path).unwrap();
    }
    assert_eq!(stdout(&client.succeed(&job(1, 600_000)).await), "600000");
}

#[tokio::test]
async fn tools_among_the_inputs_run_while_others_are_being_written() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let echo = std::fs::read("/bin/echo").unwrap();
    let jobs: Vec<_> = (0..60)
        .map(|number| Job::sh("./echo ran").program("echo", [&echo[..], &[number]].concat()))
        .collect();
    for result in futures::future::join_all(jobs.iter().map(|job| client.succeed(job))).await {
        assert_eq!(stdout(&result), "ran");
    }
}

#[tokio::test]
async fn nothing_is_written_through_an_input_symlink() {
    let farm = Farm::up("");
    let client = farm.client().await;
    std::fs::create_dir(farm.path("outside")).unwrap();
    let job = Job::sh("true").link("out", farm.path("outside").to_str().unwrap());
    for job in [
        job.clone().outputs(&["out/sub/file"]),
        job.with(|job| job.command.working_directory = "out/sub".into()),
    ] {
        let response = client.run(&job).await;
        assert_eq!(failure(&response).0, Code::InvalidArgument);
        assert_contains(failure(&response).1, &["is a file or a symlink"]);
    }
    assert!(!farm.path("outside/sub").exists());
}

#[tokio::test]
async fn copying_one_input_over_another_with_its_date_harms_no_later_action() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let job = |script| Job::sh(script).file("one", "1").file("two", "2");
    client.succeed(&job("chmod u+w one; cp -p two one")).await;
    assert_eq!(stdout(&client.succeed(&job("cat one")).await), "1");
}

#[tokio::test]
async fn the_inputs_of_a_queued_action_are_not_evicted() {
    let farm = Farm::server("max-size = '2MiB'");
    let client = farm.client().await;
    let run = client.start(&Job::sh("wc -c <d/input").file("d/input", blob(0, 300_000).1)).await;
    for seed in 1..20 {
        client.put(blob(seed, 300_000).1).await;
    }
    assert!(farm.status().await.store.unwrap().evicted > 10);
    let _worker = farm.worker("late", "").await;
    assert_eq!(stdout(&run.succeed().await), "300000");
}

#[tokio::test]
async fn a_cached_subtree_is_reused_and_is_still_checked_for_changes() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let job = |script: &str, library: &str| {
        let job = Job::sh(script).with(|job| job.action.do_not_cache = true);
        let job = (0..30).fold(job, |job, number| job.file(&format!("core/{number}.h"), [number]));
        (0..4)
            .fold(job, |job, number| job.file(&format!("{library}/{number}.h"), format!("{library}{number}")))
    };
    let list = job("ls -d */ | xargs; cat a/*; stat -c ' %i %z' a/0.h", "a");
    let first = stdout(&client.succeed(&list).await);
    assert!(first.starts_with("a/ core/\na0a1a2a3 "), "{first}");
    assert_eq!(stdout(&client.succeed(&job("ls -d */ | xargs", "b")).await), "b/ core/");
    assert_eq!(stdout(&client.succeed(&list).await), first);

    client.succeed(&job("for f in ../*.spare/*/0.h; do chmod u+w $f; echo evil >$f; done", "b")).await;
    assert!(stdout(&client.succeed(&list).await).contains("a0a1a2a3 "));
}

/// The worker does not list a directory that seems untouched, and `a/deep` would seem so.
#[tokio::test]
async fn what_is_added_deep_down_or_arrives_with_a_moved_directory_is_cleared() {
    let farm = Farm::up("--slots 1");
    let client = farm.client().await;
    let job = |script: &str| {
        let job = Job::sh(script).with(|job| job.action.do_not_cache = true);
        job.file("a/deep/f", "same").file("b/deep/f", "same").file("b/deep/extra", "more")
    };
    for tamper in ["touch a/deep/new", "cp -al b c; sleep 0.1; rm -r a; mv b a; mv c b", "chmod 0 a/deep"] {
        client.succeed(&job("sleep 0.1")).await;
        client.succeed(&job(tamper)).await;
        assert_eq!(stdout(&client.succeed(&job("ls a/deep; stat -c %a a/deep")).await), "f\n755", "{tamper}");
    }
}

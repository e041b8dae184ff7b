//! Tests inputs that appear at paths of the action's choice, and inputs that are a whole root file system.

use std::fs;

use crate::harness::*;

async fn worker(farm: &Farm, sandbox: &str, overlay: bool) -> Process {
    let flags = format!("--sandbox {sandbox} --overlay={overlay} --expose {}", farm.path("shown").display());
    farm.worker_from(unprivileged::headroom(farm, &[sandbox]), &format!("{sandbox}-{overlay}"), &flags).await
}

fn farm() -> Farm {
    let farm = Farm::server("allow-unauthenticated = true");
    fs::create_dir_all(farm.path("shown/real")).unwrap();
    std::os::unix::fs::symlink(farm.path("unseen"), farm.path("shown/link")).unwrap();
    fs::create_dir(farm.path("unseen")).unwrap();
    unprivileged::chown_to_user(&farm.path("unseen"));
    farm
}

#[tokio::test]
async fn a_mounted_directory_is_at_its_own_path_and_never_reaches_the_host() {
    let farm = farm();
    let (client, shown) = (farm.client().await, farm.path("shown").display().to_string());
    let mounting =
        |job: Job, path: &str| job.file(&format!("{path}/in"), "text").property("input-mount", path);
    for (sandbox, overlay) in
        [("namespaces", true), ("namespaces", false), ("bwrap", true), ("apptainer", true)]
    {
        let _worker = worker(&farm, sandbox, overlay).await;
        let paths = ["/home/ada/my project", &format!("{shown}/real"), &format!("{shown}/link/new")];
        let script =
            format!("pwd; cat in {}/in {}/in >'{}/out' # {sandbox} {overlay}", paths[1], paths[2], paths[0]);
        let job = paths.into_iter().fold(Job::sh(&script), mounting).outputs(&["out"]);
        let job = job.with(|job| job.command.working_directory = "home/ada/my project".into());
        let result = client.succeed(&job).await;
        assert_eq!(stdout(&result), "/home/ada/my project");
        assert_eq!(client.text(result.output_files[0].digest.as_ref()).await, "texttexttext");
        assert!(client.run(&job).await.cached_result);

        for (job, phrase) in [
            (mounting(Job::sh("true"), "/usr/lib"), "would cover a directory of the system"),
            (mounting(Job::sh("true"), "/headroom/kit"), "would cover a directory of the system"),
            (mounting(Job::sh("true"), &format!("{shown}/absent")), "has no directory of that name"),
            (
                Job::sh("true").link("a", "/").property("input-mount", "/a"),
                "is not a directory among its inputs",
            ),
            (
                Job::sh("true").link("a", "/").property("input-mount", "/a/root"),
                "is not a directory among its inputs",
            ),
        ] {
            assert_contains(failure(&client.run(&job).await).1, &[phrase]);
        }
        assert_eq!(fs::read_dir(farm.path("unseen")).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn inputs_that_are_a_root_file_system_are_all_that_the_action_sees() {
    let farm = farm();
    let client = farm.client().await;
    let script = "busybox mkdir /made; echo $PWD >/made/here; echo >/tmp/scratch; test -e /dev/null -a -e /proc/self -a ! -e /usr";
    let root = Job::new(&["/bin/busybox", "sh", "-c", script])
        .program("bin/busybox", fs::read(tool("busybox")).unwrap());
    let root = ["dev", "proc", "tmp"].into_iter().fold(root, Job::dir).outputs(&[".."]);
    let root = root.with(|job| job.command.working_directory = "build".into());
    for (sandbox, overlay) in [("namespaces", true), ("namespaces", false), ("bwrap", true)] {
        let _worker = worker(&farm, sandbox, overlay).await;
        let result = client.succeed(&root.clone().env("IN", &format!("{sandbox} {overlay}"))).await;
        let tree = reapi::Tree::decode(&*client.get(result.output_directories[0].tree_digest.as_ref()).await)
            .unwrap();
        let names: Vec<_> =
            tree.root.unwrap().directories.into_iter().map(|directory| directory.name).collect();
        assert_eq!(names, ["bin", "build", "dev", "made", "proc", "tmp"]);
        let files: Vec<_> = tree.children.into_iter().flat_map(|directory| directory.files).collect();
        assert_eq!(files.len(), 2, "{files:?}");
        assert_eq!(
            client.text(files.iter().find(|file| file.name == "here").unwrap().digest.as_ref()).await,
            "/build\n"
        );
        for (job, phrase) in [
            (root.clone().file("etc/ld.so.preload", "/evil.so"), "could load code"),
            (root.clone().link("headroom", "/"), "needs for itself"),
        ] {
            assert_contains(failure(&client.run(&job).await).1, &[phrase]);
        }
    }
    let _worker = worker(&farm, "none", false).await;
    assert_contains(failure(&client.run(&root).await).1, &["the sandbox namespaces or bwrap"]);
}

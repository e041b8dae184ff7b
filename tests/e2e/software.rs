//! Tests which of the host's software a sandbox shows to actions, and which files it keeps private.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
};

use crate::harness::{host::FakeHost, *};

/// Starts `headroom up` in the default sandbox. `$S` in `flags` stands for the site's directory, and its home is `$S/me`.
async fn up(site: &FakeHost, flags: &str) -> (Process, Client) {
    let root = site.path("").display().to_string();
    let mut up = headroom();
    up.args(["up", "--listen=0", "--sandbox=auto"]).args(flags.replace("$S/", &root).split_whitespace());
    up.env("HOME", site.path("me")).env_remove("XDG_CACHE_HOME");
    let mut up =
        Process::start(up.env("PATH", Path::new(&tool("bwrap")).parent().unwrap()), site.path("log"));
    let client = Client::connect(&up.url()).await;
    (up, client)
}

/// Lists the site's files that an action sees with their contents.
async fn readable(site: &FakeHost, client: &Client) -> Vec<String> {
    let job = Job::sh("cd $0 && find . -type f -size +0 | cut -c 3- | sort")
        .arguments(&[site.path("").to_str().unwrap()]);
    stdout(&client.succeed(&job).await).lines().map(String::from).collect()
}

#[tokio::test]
async fn software_in_a_home_directory_is_shown_and_the_rest_of_it_is_not() {
    let shown = [
        "me/.cargo/bin/cargo",
        "me/.local/bin/history",
        "me/.local/bin/tool",
        "me/.local/lib/python3.11/site-packages/package.py",
        "me/.local/share/tool/data",
        "me/Downloads/program",
        "me/bin/script",
        "me/dotfiles/bin/alias",
        "me/project/.venv/bin/activate",
        "me/project/.venv/pyvenv.cfg",
        "me/project/credentials.py",
        "scratch/home/colleague/bin/borrowed",
    ];
    let private = [
        "me/.cargo/credentials.toml",
        "me/.cargo/tokens",
        "me/.local/bin/deploy.token",
        "me/.local/share/history/commands",
        "me/.local/share/tool_keyring/passwords",
        "me/Documents/letter",
        "me/backup-linux-2025.tar",
        "me/dotfiles/aws/credentials",
        "me/project/deploy/.env",
        "me/.config/gcloud/key",
        "me/.local/share/keyrings/login",
        "me/.local/state/history",
        "me/.netrc",
        "me/.ssh/id_ed25519",
        "me/Downloads/tax-return",
        "me/notes",
        "me/project/.env",
        "me/project/.git/config",
        "me/share/diary",
        "scratch/home/colleague/thesis",
    ];
    let site = shown.iter().chain(&private).fold(FakeHost::new(), |site, path| site.file(path, "text"));
    let site = site.script("me/Downloads/program", "").link("me/bin/program", "../Downloads/program");
    let site = site.link("me/bin/keys", "../.ssh").link("me/project/home", "..");
    let site = site.script("me/bin/script", "cat $HOME/notes /nowhere");
    let site = site
        .script("me/dotfiles/bin/alias", "")
        .link("me/bin/alias", "../dotfiles/bin/alias")
        .link("me/bin/documents", "../Documents");
    for private_file in ["me/.cargo/tokens", "me/.local/bin/deploy.token"] {
        fs::set_permissions(site.path(private_file), fs::Permissions::from_mode(0o600)).unwrap();
    }
    // This file is newer than its program, as if the program had written it since it was installed.
    output_of(
        std::process::Command::new("touch")
            .args(["-d", "tomorrow"])
            .arg(site.path("me/.local/share/history/commands")),
    );
    let flags = "--env=PATH=$S/me/bin:$S/me/.local/bin:$S/me/.cargo/bin:$S/me/project/.venv/bin:\
                 $S/scratch/home/colleague/bin:$S/me:/usr/bin \
                 --env=PYTHONPATH=$S/me/project:$S/me --env=HOME=$S/me --env=XDG_CONFIG_HOME=$S/me/.config \
                 --env=XDG_DATA_DIRS=$S/me/.local/share --env=KEY=$S/me/.cargo/tokens";
    let (_up, client) = up(&site, flags).await;
    assert_eq!(readable(&site, &client).await, shown);
}

#[tokio::test]
async fn an_exposed_directory_is_shown_whole() {
    let site = FakeHost::new().file("me/project/.env", "text").file("me/project/bin/tool", "text");
    let (_up, client) = up(&site, "--env=PATH=$S/me/project/bin:/usr/bin --expose=$S/me/project").await;
    assert_eq!(readable(&site, &client).await, ["me/project/.env", "me/project/bin/tool"]);
}

#[tokio::test]
async fn what_a_sites_software_refers_to_is_shown_with_it() {
    let shown = [
        "apps/software/CMake/3.27/bin/cmake",
        "apps/software/CMake/3.27/easybuild/log",
        "apps/software/zlib/1.3/lib/libz.a",
        "conda/envs/jax/bin/activate",
        "conda/envs/jax/etc/settings",
        "gcc/bin/report",
        "gcc/bin/wrapper",
        "headers/extra/extra.h",
        "report/helper.py",
        "report/main.py",
        "gcc-real/bin/driver",
        "gcc-real/libexec/cc1",
        "licences/server.lic",
        "python/bin/python3",
        "python/lib/python3.11/os.py",
        "rocm/include/hip.h",
        "spack/.spack-db/index.json",
        "spack/linux/hdf5-abc/bin/h5dump",
        "spack/linux/szip-def/lib/libsz.a",
        "src/package/__init__.py",
        "venv/lib/python3.11/site-packages/__editable___package_finder.py",
        "venv/pyvenv.cfg",
    ];
    let others = ["conda/envs/other/bin/tool", "data/set", "src/notes", "tables/v1/table", "unused/bin/tool"];
    let site = shown.iter().chain(&others).fold(FakeHost::new(), |site, path| site.file(path, "text"));
    let at = |path| site.path(path).display().to_string();
    let (wrapper, settings) =
        (format!("exec '{}' \"$@\"", at("gcc-real/bin/driver")), format!("home = {}", at("python/bin")));
    let report = format!("DATA={} python3 {}", at("tables/v1"), at("report/main.py"));
    let finder = format!("MAPPING = {{'package': '{}'}}", at("src/package"));
    let site = (site.script("gcc/bin/wrapper", &wrapper).script("gcc-real/bin/driver", "echo driven"))
        .file("venv/pyvenv.cfg", &settings)
        .file("venv/lib/python3.11/site-packages/__editable___package_finder.py", &finder)
        .file("venv/bin/empty", "")
        .script("gcc/bin/report", &report)
        .link("view/bin/h5dump", "../../spack/linux/hdf5-abc/bin/h5dump");
    let flags = "--env=PATH=$S/apps/software/CMake/3.27/bin:$S/conda/envs/jax/bin:$S/gcc/bin:$S/venv/bin:$S/view/bin:/usr/bin \
                 --env=ROCM_HOME=$S/rocm --env=LM_LICENSE_FILE=$S/licences/server.lic --env=DATA=$S/data \
                 --env=CPPFLAGS=-isystem$S/headers/extra";
    let (_up, client) = up(&site, flags).await;
    let mut expected = shown.to_vec();
    expected.sort_unstable();
    assert_eq!(readable(&site, &client).await, expected);
    assert_eq!(stdout(&client.succeed(&Job::new(&["wrapper"])).await), "driven");
}

#[tokio::test]
async fn links_to_software_stay_links_in_each_sandbox() {
    for kind in ["namespaces", "bwrap", "apptainer"] {
        let farm = Farm::server("allow-unauthenticated = true");
        fs::create_dir_all(farm.path("net/sw/tool-1.0/bin")).unwrap();
        host::write_script(&farm.path("net/sw/tool-1.0/bin/where"), "readlink -f \"$0\"");
        for (target, link) in [("net/sw", "sw"), ("tool-1.0", "net/sw/tool")] {
            std::os::unix::fs::symlink(target, farm.path(link)).unwrap();
        }
        let flags = format!("--sandbox {kind} --env PATH={}:/usr/bin", farm.path("sw/tool/bin").display());
        let _worker = farm.worker_from(unprivileged::headroom(&farm, &[kind]), "node", &flags).await;
        let output = stdout(&farm.client().await.succeed(&Job::new(&["where"])).await);
        assert_eq!(Path::new(&output), farm.path("net/sw/tool-1.0/bin/where").canonicalize().unwrap());
    }
}

/// A preloaded library that answers for every user id, as a directory service such as LDAP would.
const DIRECTORY_SERVICE: &str = r#"
#include <pwd.h>
int getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, struct passwd **found) {
  *entry = (struct passwd){"from-ldap", "x", uid, uid, "", "/net/home/from-ldap", "/bin/sh"};
  *found = entry;
  return 0;
}"#;

#[tokio::test]
async fn a_user_from_a_directory_service_has_a_name_and_an_empty_home() {
    if !unprivileged::is_root() {
        return not_tested("only root can become a user that /etc/passwd lacks");
    }
    let farm = Farm::server("allow-unauthenticated = true");
    host::compile(&farm.path("ldap.so"), DIRECTORY_SERVICE, "-shared -fPIC");
    let mut program = unprivileged::headroom(&farm, &["bwrap"]);
    program.uid(54321).gid(54321).env("LD_PRELOAD", farm.path("ldap.so"));
    let _worker = farm.worker_from(program, "node", "--sandbox bwrap").await;
    for round in ["first", "second"] {
        let script =
            format!("whoami; cd ~from-ldap && pwd && ls && touch {round}; getent passwd root | cut -d: -f3");
        let output = stdout(&farm.client().await.succeed(&Job::sh(&script)).await);
        assert_eq!(output, "from-ldap\n/net/home/from-ldap\n0");
    }
}

#[tokio::test]
async fn a_private_file_that_is_made_later_is_hidden_too() {
    let site = FakeHost::new().file("me/project/module.py", "public");
    let (_up, client) = up(&site, "--env=PYTHONPATH=$S/me/project").await;
    assert_eq!(readable(&site, &client).await, ["me/project/module.py"]);
    fs::write(site.path("me/project/.env"), "secret").unwrap();
    let job = Job::sh("cat $0/*.py $0/.env").arguments(&[site.path("me/project").to_str().unwrap()]);
    assert_eq!(stdout(&client.succeed(&job).await), "public");
}

#[tokio::test]
async fn the_data_that_a_script_names_is_not_shown() {
    let site = FakeHost::new().file("data/payroll/2026.csv", "private").file("data/keys.txt", "private");
    let backup =
        format!("cp -r {} {} .", site.path("data/payroll").display(), site.path("data/keys.txt").display());
    let site = site.script("tools/bin/backup", &backup);
    let (_up, client) = up(&site, "--env=PATH=$S/tools/bin:/usr/bin").await;
    assert_eq!(readable(&site, &client).await, ["tools/bin/backup"]);
}

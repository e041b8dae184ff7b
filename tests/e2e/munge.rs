//! Tests logging in with real MUNGE, as several Unix users.

use std::{fs, os::unix::fs::PermissionsExt};

use headroom_proto::v1::{self, logins_client::LoginsClient};

use crate::harness::{campus::Campus, proxy::Proxy, *};

const RULES: &str = r#"
[login]
recheck-interval = "100ms"
[groups.students]
roles = "execute"
instances = "students/$USER"
pools = "small"
quota = "1MiB"
weight = 2
[groups.staff]
roles = "admin"
instances = "staff"
[pools.small]
[pools.large]
"#;

#[tokio::test]
async fn a_login_follows_the_users_groups_and_the_rules() {
    let Some(campus) = Campus::start(&["keeper", "ada", "eve"], false) else { return };
    campus.set_groups(&[("students", "ada"), ("staff", "ada"), ("guests", "eve")]);
    let (_server, url) = campus.server("keeper", RULES);
    let (login, refusal) =
        (format!("headroom login {url}"), |user, script: &str| error_of(&mut campus.shell(user, script)));

    assert_contains(&refusal("eve", &login), &["none of the groups", "students, staff", "eve, guests"]);
    assert_contains(&campus.run("ada", &login), &["Unix user keeper (", "Instance: students/ada"]);
    for file in files_under(&campus.path("home/ada/.config/headroom")) {
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_contains(
        &campus.run("ada", "headroom whoami"),
        &["Groups: students, staff", "students/ada  small"],
    );
    campus.run("ada", "headroom status; headroom history forget --all --instance staff");
    assert_contains(&refusal("ada", "headroom history forget --all"), &["limited to \"staff\""]);
    assert_contains(&refusal("ada", "headroom status --instance students/eve"), &["may not read"]);
    assert_contains(&refusal("ada", "headroom run --pool large true"), &["may use only small"]);

    // The server's own Unix user is an admin.
    campus.run("keeper", &login);
    let _waiting = Process::start(
        &mut campus.shell("ada", "exec headroom run --pool small true"),
        campus.path("run.log"),
    );
    let status = || json_of(&mut campus.shell("keeper", "headroom status --json"));
    until("the action waits", async || status()["users"][0]["weight"] == 2).await;
    assert_contains(&campus.run("keeper", "headroom cache stats"), &["students/ada", "1 MiB"]);
    assert_contains(&campus.run("keeper", "headroom log"), &["logged in with MUNGE"]);

    let may = |user, script| campus.shell(user, script).output().unwrap().status.success();
    campus.set_groups(&[("guests", "eve,ada")]);
    until("ada has lost access", async || !may("ada", "headroom status")).await;
    assert_contains(&refusal("ada", "headroom status"), &["none of the groups"]);
    let with_guests = format!("{RULES}[groups.guests]\nroles = 'read'\ninstances = 'open'");
    fs::write(campus.path("home/keeper/farm.toml"), with_guests).unwrap();
    until("the new rule applies", async || may("ada", "headroom status --instance open")).await;
    assert_contains(&campus.run("eve", &login), &["Instance: open"]);

    campus.set_groups(&[]);
    until("eve has lost access", async || !may("eve", "headroom status")).await;
    campus.run("eve", "headroom logout");
    assert!(!campus.run("keeper", "headroom token list").contains("eve "));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_credential_is_good_for_one_server_and_once() {
    let Some(campus) = Campus::start(&["keeper", "other", "ada"], false) else { return };
    campus.set_groups(&[("students", "ada")]);
    let ((_first, url), (_second, other_url)) =
        (campus.server("keeper", RULES), campus.server("other", RULES));
    let relay = Proxy::to(&url).await;
    let through_relay = error_of(&mut campus.shell("ada", &format!("headroom login {}", relay.url)));
    assert_contains(&through_relay, &["does not know as its own address"]);

    // This `munge` keeps the credential that a real login makes.
    host::write_script(
        &campus.path("home/ada/munge"),
        &format!("'{}' \"$@\" | tee ~/kept", campus.path("slurm/bin/munge").display()),
    );
    campus.run("ada", &format!("PATH=~:$PATH headroom login {url}"));
    let credential = fs::read_to_string(campus.path("home/ada/kept")).unwrap();
    let log_in = async |url: &str, credential: &str| {
        let request = v1::LogInRequest { credential: credential.into(), ..Default::default() };
        LoginsClient::new(Client::connect(url).await.connection).log_in(request).await
    };
    assert_refused(log_in(&url, &credential).await, Code::Unauthenticated, "Replayed");
    assert_refused(log_in(&other_url, &credential).await, Code::Unauthenticated, "Unauthorized");

    // Slurm's commands make credentials like this one, which any user can decode.
    assert_refused(
        log_in(&url, &campus.run("ada", "munge -n")).await,
        Code::Unauthenticated,
        "another server",
    );
    assert_refused(log_in(&url, "MUNGE:forged:").await, Code::Unauthenticated, "refused");
}

//! Tests invitations, saved logins, and the links that open the pages.

use std::process::Command;

use super::BACK_END;
use crate::harness::{browser::Browser, *};

fn farm(config: &str) -> Farm {
    let mut farm = BACK_END.start("server --auth", config);
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    farm
}

/// Returns a command that runs `line` for someone whose only settings are those that logins have saved in `home`.
fn person(farm: &Farm, home: &str, line: &str) -> Command {
    let mut command = headroom();
    command.env("XDG_CONFIG_HOME", farm.path(home)).args(line.trim_start_matches("headroom ").split(' '));
    command
}

#[tokio::test]
async fn an_invitation_works_once_and_the_login_needs_no_flags_until_logout() {
    let farm = farm("[groups.class]\nroles = 'execute'\ninstances = 'class/$USER'");
    let line = output_of(&mut farm.command("invite Ada --group class"));
    let invitation = line.rsplit(' ').next().unwrap();
    std::fs::write(farm.path("invitation"), invitation).unwrap();
    assert_contains(
        &error_of(farm.command("whoami --token-file").arg(farm.path("invitation"))),
        &["not one of this farm's"],
    );

    let tries: Vec<_> =
        ["one", "two", "three"].map(|home| (home, person(&farm, home, &line).spawn().unwrap())).into();
    let winners: Vec<_> = tries
        .into_iter()
        .filter_map(|(home, mut child)| child.wait().unwrap().success().then_some(home))
        .collect();
    let [home] = winners[..] else { panic!("{winners:?}") };
    assert_contains(&error_of(&mut person(&farm, "late", &line)), &["has been used"]);
    assert_contains(&output_of(&mut person(&farm, home, "whoami")), &["User: ada", "Instance: class/ada"]);
    output_of(&mut person(&farm, home, "status"));
    assert_contains(&error_of(&mut person(&farm, home, "invite eve")), &["may not manage tokens"]);

    let another = output_of(&mut farm.command("invite zed --group class,class"));
    assert_contains(&error_of(&mut person(&farm, home, &another)), &["as ada already", "`headroom logout`"]);
    assert_contains(&output_of(&mut person(&farm, home, "login")), &["already", "User: ada"]);

    // Another server never gets the token, and an explicit token never goes to the saved server.
    let other = Farm::with_auth("server", "");
    assert_contains(
        &error_of(&mut person(&farm, home, &format!("whoami --server {}", other.url))),
        &["needs a token"],
    );
    let mut explicit = person(&farm, home, "whoami --token-file");
    assert!(!error_of(explicit.arg(farm.path("invitation"))).contains("not one of this farm's"));

    output_of(&mut person(&farm, home, "logout"));
    assert_eq!(files_under(&farm.path(home)), [] as [std::path::PathBuf; 0]);
    assert!(!output_of(&mut farm.command("token list")).contains("ada"));
    assert_contains(&error_of(&mut person(&farm, home, "logout")), &["not logged in"]);
}

#[tokio::test]
async fn a_login_lasts_while_it_is_used_and_an_invitation_does_not() {
    let farm = farm("[login]\nlifetime = '20s'");
    let late = output_of(&mut farm.command("invite bob --expires 1s"));
    output_of(&mut person(&farm, "ada", &output_of(&mut farm.command("invite ada"))));
    let expiry =
        || json_of(&mut person(&farm, "ada", "whoami"))["token"]["expires_seconds"].as_u64().unwrap();
    let first = expiry();
    until("the token is renewed", async || expiry() > first).await;
    assert_contains(&error_of(&mut person(&farm, "bob", &late)), &["invitation of \"bob\" expired"]);
    assert_contains(&error_of(&mut farm.command("invite bob --expires never")), &["within 30 days"]);
    assert_contains(&error_of(&mut farm.command("invite bob --group none")), &["no table for the group"]);
    assert_contains(
        &error_of(&mut person(&farm, "bob", &format!("login {}", farm.url))),
        &["lets no Unix group log in"],
    );
}

#[tokio::test]
async fn a_link_opens_the_pages_once_and_nothing_else() {
    let (farm, browser) = (farm(""), Browser::start().await);
    let token = farm.token("ada --role write");
    let link = || output_of(farm.command("web --token-file").arg(&token));
    let first = link();
    browser.open(&first).await;
    assert_eq!(browser.url().await, farm.http() + "/");
    browser.follow("Builds").await;
    assert_contains(&browser.text("main").await, &["no build yet"]);
    assert_eq!(browser.run("return document.cookie").await, "");
    assert_contains(
        &http::get(&farm, first.strip_prefix(&farm.http()).unwrap()).text(),
        &["works only once"],
    );

    let jar = farm.path("cookies");
    let code = |method, path: &str| {
        http::send(http::curl(&farm, method, path).arg("-b").arg(&jar).arg("-c").arg(&jar), None).code
    };
    assert_eq!(code("GET", link().strip_prefix(&farm.http()).unwrap()), 303);
    assert_eq!([code("GET", "/builds"), code("GET", "/kv/key"), code("PUT", "/kv/key")], [200, 401, 401]);
    output_of(&mut farm.command(&format!("token revoke {}", read_token(&token))));
    assert_ne!(code("GET", "/builds"), 200);
}

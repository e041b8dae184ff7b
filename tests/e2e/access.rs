//! Tests whom the server serves: only its owner without authentication, and the holders of tokens with it.

use std::{fs, os::unix::fs::MetadataExt};

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn with_no_authentication_only_the_owner_is_served() {
    let farm = Farm::server("");
    assert_eq!(http::put(&farm, "/kv/mine", b"1").code, 201);
    let proxied =
        http::send(http::curl(&farm, "GET", "/kv/mine").args(["-H", "X-Forwarded-For: 127.0.0.9"]), None);
    assert_eq!(proxied.code, 403);
    if !unprivileged::is_root() {
        return not_tested("only root can act as another Unix user");
    }
    let as_other_user = |path| http::send(unprivileged::as_user(&mut http::curl(&farm, "GET", path)), None);
    assert_eq!((as_other_user("/kv/mine").code, as_other_user("/healthz").code), (403, 200));
    for arguments in ["status", "run true", "token create me --role admin"] {
        let stderr = error_of(
            farm.set_connection_env(&mut unprivileged::headroom(&farm, &[])).args(arguments.split(' ')),
        );
        assert_contains(&stderr, &["only the Unix user who started it"]);
    }
    let new = Farm::start("server --auth", "");
    assert_contains(
        &error_of(new.set_connection_env(&mut unprivileged::headroom(&new, &[])).args(["token", "list"])),
        &["needs a token"],
    );
}

#[test]
fn cross_site_and_dns_rebinding_requests_are_refused() {
    for config in ["", "allow-unauthenticated = true"] {
        let farm = Farm::server(&format!("hosts = ['Farm.example']\n{config}"));
        for (headers, is_served) in [
            ("Host: localhost:1", true),
            ("Host: [::1]", true),
            ("Host: FARM.example.", true),
            ("Host: rebound.example", false),
            ("Host: localhost.rebound.example", false),
            ("Host: localhost:1|Origin: http://localhost:1", true),
            ("Host: localhost:1|Origin: http://localhost:2", false),
            ("Origin: https://site.example", false),
            ("Origin: null", false),
            ("Sec-Fetch-Site: cross-site|Sec-Fetch-Dest: script", false),
            ("Sec-Fetch-Site: cross-site|Sec-Fetch-Dest: document", true),
        ] {
            let headers = || headers.split('|').flat_map(|header| ["-H", header]);
            let reply = http::send(http::curl(&farm, "PUT", "/kv/key").args(headers()), Some(b"x"));
            assert_eq!(reply.code, if is_served { 201 } else { 403 }, "{:?}", headers().collect::<Vec<_>>());
            // A web page can also send gRPC over HTTP/1.1.
            let mut grpc = http::curl(&farm, "POST", "/headroom.v1.Admin/GetStatus");
            let reply = http::send(
                grpc.args(headers()).args(["-i", "-H", "Content-Type: application/grpc"]),
                Some(&[0; 5]),
            );
            assert_eq!(reply.text().contains("grpc-status: 7"), !is_served, "{}", reply.text());
        }
    }
}

#[tokio::test]
async fn the_owner_makes_the_first_admin_token_and_needs_it_from_then_on() {
    let mut farm = Farm::start("server --auth", "");
    assert_contains(&error_of(&mut farm.command("status")), &["needs a token"]);
    let reader = farm.token("Ada --role READ --expires never");
    let admin = farm.token("root --role admin");
    assert_eq!(fs::metadata(&admin).unwrap().mode() & 0o777, 0o600);
    assert_contains(&error_of(&mut farm.command("token list")), &["needs a token"]);

    farm.connect.token_file = Some(admin.clone());
    farm.restart(Signal::KILL);
    let listed = json_of(&mut farm.command("token list"));
    assert_eq!(
        (&listed[0]["user"], &listed[0]["expires_seconds"], &listed[1]["instances"][0]),
        (&"ada".into(), &0.into(), &"*".into())
    );
    for (arguments, phrase) in [
        ("create a --role exectue", "Did you mean \"execute\"?"),
        ("create a --role read --pool gpu", "only the roles worker and execute"),
        ("create a --role read --expires 30", "with its unit"),
        ("create a --role read --output /no/such/file", "cannot create"),
        ("revoke 00000000", "no token \"00000000\""),
        ("revoke --user nobody", "no token of user"),
    ] {
        assert_contains(&error_of(&mut farm.command(&format!("token {arguments}"))), &[phrase]);
    }
    assert_eq!(json_of(&mut farm.command("token list")), listed);

    let token = read_token(&reader);
    for (flag, value) in [
        ("--oauth2-bearer", token.clone()),
        ("--user", format!("anyone:{token}")),
        ("--user", format!("{token}:")),
    ] {
        assert_eq!(http::send(http::curl(&farm, "GET", "/kv/absent").args([flag, &value]), None).code, 404);
    }
    fs::write(&reader, format!("\u{feff} {token}\r\n")).unwrap();
    farm.client_with(&reader).await.status().await;
    assert!(!error_of(&mut farm.command(&format!("status --token-file {token}"))).contains(&token));

    output_of(&mut farm.command(&format!("token revoke {token}")));
    farm.restart(Signal::KILL);
    assert_contains(&error_of(farm.command("status --token-file").arg(&reader)), &["revoked"]);
    for file in files_under(&farm.path("data")).into_iter().chain([farm.path("server.log")]) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        assert!(
            [&token, &read_token(&admin)].iter().all(|token| !text.contains(&token[20..])),
            "{}",
            file.display()
        );
    }
}

#[tokio::test]
async fn a_token_expires_and_revoking_a_workers_token_stops_the_worker() {
    let farm = Farm::with_auth("server --allow-unsandboxed", "");
    let expiring = farm.client_with(&farm.token("brief --role read --expires 1s")).await;
    until("it has expired", async || {
        expiring.result(blob(1, 1).0).await.unwrap_err().message().contains("expired at")
    })
    .await;

    let mut worker =
        farm.worker("node", &format!("--token-file {}", farm.token("nodes --role worker").display())).await;
    let _run = farm.client().await.start(&Job::sh("mark pid $$; gate never")).await;
    let pid = farm.wait_for_marks("pid", 1).await.remove(0);
    output_of(&mut farm.command("token revoke --user Nodes"));
    assert!(!worker.exit().await.success() && !is_alive(&pid));
    assert_contains(&worker.log(), &["revoked"]);
}

#[tokio::test]
async fn a_worker_joins_only_its_tokens_pools_and_needs_a_sandbox_unless_the_pool_allows_none() {
    let farm = Farm::with_auth("server", "[pools.friends]\nallow-unsandboxed = true");
    let token =
        format!("--token-file {}", farm.token("nodes --role worker --pool friends,default").display());
    for (pool, phrase) in [("default", "has no sandbox"), ("gpu", "may not work in pool \"gpu\"")] {
        let mut worker = farm.start_worker(headroom(), pool, &format!("{token} --pool {pool}"));
        assert!(!worker.exit().await.success());
        assert_contains(&worker.log(), &[phrase]);
    }
    let _worker = farm.worker("node", &format!("{token} --pool friends")).await;
    let user = farm.client_with(&farm.token("ada --role execute --instance lab/*")).await.of("lab/a");
    let job = Job::sh("cp in out").file("in", "x").outputs(&["out"]).property("Pool", "friends");
    user.succeed(&job).await;
    assert!(
        user.run(&job).await.cached_result,
        "the farm's own results are stored, though the user may write none"
    );
}

#[tokio::test]
async fn a_public_instance_can_be_read_with_no_token() {
    let farm = Farm::with_auth("server", "public-instances = ['open']");
    let (open, closed) =
        (farm.client().await.of("open").put("a").await, farm.client().await.of("closed").put("a").await);
    assert_eq!(http::get(&farm, &format!("/open/cas/{}", open.short(64))).body, b"a");
    assert_eq!(http::get(&farm, &format!("/closed/cas/{}", closed.short(64))).code, 401);
    assert_eq!(http::put(&farm, "/open/kv/key", b"a").code, 401);
    let anonymous = Client::connect(&farm.url).await.of("open");
    assert!(anonymous.has(open).await);
    let status =
        anonymous.admin().get_status(headroom_proto::v1::GetStatusRequest { instance: "open".into() }).await;
    assert_refused(status, Code::Unauthenticated, "needs a token");
}

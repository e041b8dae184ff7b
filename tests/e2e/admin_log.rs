//! Tests the log of who changed what.

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn the_log_says_who_changed_what_and_outlives_the_server() {
    let mut farm = Farm::with_auth("up --allow-unsandboxed", "");
    let ci = farm.token("ci --role write");
    let (action, secret) = (blob(1, 1).0, read_token(&ci));
    farm.client_with(&ci).await.put_result(action, reapi::ActionResult::default()).await.unwrap();
    output_of(farm.command(&format!("cache delete {action} --token-file")).arg(&ci));
    for method in ["PUT", "DELETE"] {
        http::send(http::curl(&farm, method, "/kv/key").args(["--oauth2-bearer", &secret]), Some(b"value"));
    }
    let pools = json_of(&mut farm.command("pool list"));
    output_of(farm.command("pool accept default").arg(pools[0]["fingerprint"].as_str().unwrap()));
    output_of(&mut farm.command("token revoke --user ci"));
    farm.restart(Signal::KILL);
    farm.client().await.put("blob").await;
    output_of(&mut farm.command("cache delete --all"));

    let log = json_of(&mut farm.command("log"));
    let events = log["events"].as_array().unwrap().iter();
    let lines: Vec<_> =
        events.map(|event| format!("{} {}", event["user"], event["what"].as_str().unwrap())).collect();
    let expected = [
        "\"(the server's owner)\" made token",
        "\"admin\" made token",
        &format!("\"ci\" deleted the result of {}", action.short(64)),
        "\"ci\" deleted the value \"key\"",
        "\"admin\" accepted fingerprint",
        "\"admin\" revoked token",
        "\"admin\" cleared instance",
    ];
    assert_eq!(lines.len(), expected.len(), "{lines:#?}");
    for (line, start) in lines.iter().zip(expected) {
        assert!(line.starts_with(start) && !line.contains(&secret), "{lines:#?}");
    }
    let found = output_of(&mut farm.command("log TOKEN --limit 1"));
    assert!(found.lines().count() == 2 && found.contains("revoked token"), "{found}");
}

//! Tests the changes to the config and to the certificates that apply without a restart.

use std::fs;

use crate::{harness::*, tls::Authority};

const APPLIED: &str = "has applied the changes";

#[tokio::test]
async fn users_quotas_and_rules_change_at_once_and_a_wrong_file_changes_nothing() {
    let config = "public-instances = 'open'\n[users.admin]\nweight = 2\n[instances.small]\nquota = '1M'\n[pools.default]";
    let farm = Farm::with_auth("server", config);
    let client = farm.client().await.of("small");
    let fits = async || client.cas().write(vec![blob(1, 2 << 20)]).await.is_ok();
    assert!(!fits().await);
    farm.edit_config("'1M'", "'8M'", APPLIED).await;
    assert!(fits().await);

    let _first = client.start(&Job::sh("true")).await;
    farm.edit_config("weight = 2", "weight = 5\nmax-queued = 2", APPLIED).await;
    let _second = client.start(&Job::sh("false")).await;
    assert_eq!(client.status().await.users[0].weight, 5);
    assert_refused(client.try_start(&Job::sh("echo")).await, Code::ResourceExhausted, "2 actions queued");

    assert_eq!(http::get(&farm, "/open/kv/key").code, 404);
    farm.edit_config("public-instances = 'open'", "max-size = '1G'", APPLIED).await;
    assert_eq!(http::get(&farm, "/open/kv/key").code, 401);
    assert_contains(&farm.server.log(), &["restart the server to apply the changes to: max-size"]);

    farm.edit_config("quota = '8M'", "quota = '1M'\nqouta = 1", "keeps its earlier settings").await;
    until("the status says why", async || {
        output_of(&mut farm.command("status")).contains("unknown key \"qouta\"")
    })
    .await;
    assert!(client.cas().write(vec![blob(2, 2 << 20)]).await.is_ok());

    let groups = "[groups.a]\nroles = 'read'\ninstances = 's/$USER'\nquota = '1G'\n[groups.b]\nroles = 'read'\ninstances = 's/$USER'\nquota = '2G'";
    farm.edit_config("qouta = 1", groups, "another group gives the instances").await;
}

#[tokio::test]
async fn a_new_certificate_is_served_once_its_key_is_there_too() {
    let (old, new) = (Authority::new(), Authority::new());
    let mut farm = old.farm("", "");
    let connected = farm.client().await;
    connected.status().await;
    let (cert, key) = new.sign("server");
    fs::copy(cert, old.path().with_file_name("server.pem")).unwrap();
    until("it is refused", async || farm.server.log().contains("keeps its earlier certificate")).await;
    farm.status().await;

    fs::copy(key, old.path().with_file_name("server.key")).unwrap();
    until("it is loaded", async || farm.server.log().contains("loaded a new certificate")).await;
    assert_contains(&error_of(&mut farm.command("status")), &["certificate"]);
    farm.connect.ca_cert = Some(new.path());
    farm.status().await;
    connected.status().await;
}

//! Tests the Remote Asset API, and the archives.

use base64::{Engine, prelude::BASE64_STANDARD};
use headroom_proto::{
    asset::{self, fetch_client::FetchClient, push_client::PushClient},
    google::protobuf::Timestamp,
};
use rustix::process::Signal;

use super::BACK_END;
use crate::harness::{site::Site, *};

fn qualifier(name: &str, value: &str) -> asset::Qualifier {
    asset::Qualifier { name: name.into(), value: value.into() }
}

fn checksum(digest: Digest) -> asset::Qualifier {
    qualifier("checksum.sri", &format!("sha256-{}", BASE64_STANDARD.encode(digest.hash)))
}

/// Fetches a blob, and returns its contents or the error within the response.
async fn fetch(
    client: &Client,
    uris: &[&str],
    qualifiers: &[asset::Qualifier],
) -> Result<Vec<u8>, tonic::Status> {
    let request = asset::FetchBlobRequest {
        instance_name: client.instance.clone(),
        uris: uris.iter().map(|uri| (*uri).into()).collect(),
        qualifiers: qualifiers.into(),
        digest_function: client.function.to_wire(),
        ..Default::default()
    };
    let response = FetchClient::new(client.connection.clone()).fetch_blob(request).await?.into_inner();
    match response.status.unwrap() {
        status if status.code == 0 => Ok(client.get(response.blob_digest.as_ref()).await),
        status => Err(tonic::Status::new(status.code.into(), status.message)),
    }
}

#[tokio::test]
async fn a_file_is_fetched_once_for_all_and_outlasts_eviction_and_its_url() {
    let (digest, data) = blob(1, 3 << 20);
    let site = Site::start(vec![("a.tar", data.clone())]);
    let mut farm =
        BACK_END.with_size_limit("8M", &format!("[downloads]\nallow = '{}/*'\nmax-size = '1G'", site.url));
    let (client, wanted) =
        (farm.client().await, [checksum(digest), qualifier("http_header:Authorization", "secret")]);
    let uris = [
        "https://refused.example/a.tar",
        &format!("{}/gone", site.url),
        &format!("{0}/redirect/{0}/a.tar", site.url),
    ];
    let askers = ["ada", "ada", "bob", "bob"].map(|instance| client.of(instance));
    for fetched in futures::future::join_all(askers.iter().map(|asker| fetch(asker, &uris, &wanted))).await {
        assert!(fetched.unwrap() == data);
    }
    assert_eq!([site.requests_with("GET /a.tar"), site.requests_with("secret")], [1, 0]);

    for seed in 2..10 {
        client.cas().write(vec![blob(seed, 2 << 20)]).await.unwrap();
        BACK_END.wait_for_eviction(&client).await;
    }
    assert!(!client.of("ada").has(digest).await && client.has(blob(7, 2 << 20).0).await);
    if BACK_END == BackEnd::Embedded {
        farm.restart(Signal::KILL);
    }
    std::fs::write(farm.path("a.tar"), &data).unwrap();
    let sha512 = output_of(
        std::process::Command::new("sh")
            .args(["-c", "$0 dgst -sha512 -binary a.tar | base64 -w0", &tool("openssl")])
            .current_dir(farm.path("")),
    );
    let late = Client { function: DigestFunction::Blake3, ..farm.client().await.of("cy") };
    let by_sha512 = [qualifier("checksum.sri", &format!("sha512-{sha512}"))];
    assert!(fetch(&late, &["https://dead.example/a.tar"], &by_sha512).await.unwrap() == data);

    assert_contains(
        &output_of(&mut farm.command("downloads")),
        &["3 MiB of 1 GiB in 1 archive", &digest.short(12), "/a.tar"],
    );
    output_of(&mut farm.command(&format!("downloads delete {}", digest.short(8))));
    assert_refused(
        fetch(&client.of("dee"), &uris[..1], &wanted).await,
        Code::PermissionDenied,
        "may not fetch it",
    );
}

#[tokio::test]
async fn what_the_rules_or_the_checksum_do_not_allow_is_refused_and_not_kept() {
    let (site, other) = (Site::start(vec![("a", b"text".into())]), Site::start(vec![("a", b"text".into())]));
    let by_name = other.url.replace("127.0.0.1", "localhost");
    let config = format!(
        "[downloads]\nallow = ['{}/*', '{by_name}/*']\nmax-file-size = '8M'\ntimeout = '3s'",
        site.url
    );
    let farm = BACK_END.server(&config);
    let (client, wanted) = (farm.client().await, [checksum(DigestFunction::Sha256.digest(b"other"))]);
    for (uri, code, phrase) in [
        (format!("{}/a", site.url), Code::Aborted, "its sha256 is 982d9e3e"),
        (format!("{}/a", other.url), Code::PermissionDenied, "may not fetch it"),
        (
            format!("{}/redirect/{}/a?key=secret", site.url, other.url),
            Code::PermissionDenied,
            "/a, which the farm may not",
        ),
        (format!("{by_name}/a"), Code::PermissionDenied, "private address"),
        (format!("{}/redirect/{by_name}/a", site.url), Code::PermissionDenied, "private address"),
        (format!("{}/redirect/file:///etc/passwd", site.url), Code::PermissionDenied, "may not fetch"),
        (format!("{}/loop", site.url), Code::Unavailable, "more than 10 times"),
        (format!("{}/endless", site.url), Code::ResourceExhausted, "larger than 8 MiB"),
        (format!("{}/trickle", site.url), Code::DeadlineExceeded, "took over 3s"),
        (format!("{}/short", site.url), Code::Unavailable, ""),
        (format!("{}/none", site.url), Code::NotFound, "404"),
    ] {
        assert_refused(fetch(&client, &[&uri], &wanted).await, code, phrase);
    }
    let slow = format!("{}/trickle", site.url);
    futures::future::join_all([0; 3].map(async |_| fetch(&client, &[&slow], &wanted).await.unwrap_err()))
        .await;
    assert_eq!([site.requests_with("/trickle"), other.requests_with("GET")], [2, 0]);
    assert_contains(&output_of(&mut farm.command("downloads list")), &["in 0 archives"]);
    assert_eq!(client.status().await.store.unwrap().entries, 0);

    // A farm fetches nothing by default.
    let closed = BACK_END.server("");
    assert_refused(
        fetch(&closed.client().await, &[&format!("{}/a", other.url)], &[]).await,
        Code::PermissionDenied,
        "`allow`",
    );
}

#[tokio::test]
async fn a_signed_url_or_a_push_stays_in_its_instance() {
    let site = Site::start(vec![("a", b"licensed".into())]);
    let farm = BACK_END.server(&format!("[downloads]\nallow = '{}'", site.url));
    let (ada, eve) = (farm.client().await.of("ada"), farm.client().await.of("eve"));
    let (digest, signed) = (ada.function.digest(b"licensed"), format!("{}/a?signature=1", site.url));
    for _ in 0..2 {
        assert_eq!(fetch(&ada, &[&signed], &[checksum(digest)]).await.unwrap(), b"licensed");
    }
    assert_eq!(site.requests_with("GET"), 1);
    assert_refused(
        fetch(&eve, &["https://a.example/"], &[checksum(digest)]).await,
        Code::PermissionDenied,
        "does not have",
    );
    assert!(eve.cas().read(digest).await.is_err());

    let (mut push, version) = (PushClient::new(ada.connection.clone()), vec![qualifier("version", "1")]);
    let blob_of = |instance: &str, uri: &str, expire_at| asset::PushBlobRequest {
        instance_name: instance.into(),
        uris: vec![uri.into()],
        qualifiers: version.clone(),
        blob_digest: Some(digest.to_wire()),
        expire_at,
        ..Default::default()
    };
    assert_refused(push.push_blob(blob_of("eve", "urn:a", None)).await, Code::FailedPrecondition, "");
    push.push_blob(blob_of("ada", "urn:a", None)).await.unwrap();
    push.push_blob(blob_of("ada", "urn:old", Some(Timestamp { seconds: 1, nanos: 0 }))).await.unwrap();
    assert_eq!(fetch(&ada, &["urn:none", "urn:a"], &version).await.unwrap(), b"licensed");
    assert_eq!(fetch(&ada, &["urn://fdc:example.org:absent"], &[]).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(fetch(&ada, &["urn:absent"], &[]).await.unwrap_err().code(), Code::NotFound);
    for (client, uri) in [(&ada, "urn:old"), (&eve, "urn:a")] {
        assert_refused(
            fetch(client, &[uri], &version).await,
            Code::InvalidArgument,
            "nothing has been pushed",
        );
    }

    let job = Job::sh("true").file("dir/file", "text");
    ada.upload(&job).await;
    let root = reapi::Action::decode(&*ada.cas().read(job.blobs(ada.function).0).await.unwrap())
        .unwrap()
        .input_root_digest;
    let (instance_name, uris) = ("ada".to_owned(), vec!["urn:tree".to_owned()]);
    let request = asset::FetchDirectoryRequest {
        instance_name: instance_name.clone(),
        uris: uris.clone(),
        ..Default::default()
    };
    let fetch_tree = async || {
        FetchClient::new(ada.connection.clone()).fetch_directory(request.clone()).await.unwrap().into_inner()
    };
    assert_eq!(fetch_tree().await.status.unwrap().code, Code::NotFound as i32);
    push.push_directory(asset::PushDirectoryRequest {
        instance_name,
        uris,
        root_directory_digest: root.clone(),
        ..Default::default()
    })
    .await
    .unwrap();
    assert_eq!(fetch_tree().await.root_directory_digest, root);
}

#[tokio::test]
async fn an_import_takes_a_directory_or_a_repository_cache_and_keeps_within_its_limit() {
    let farm = BACK_END.server("[downloads]\nmax-size = '4M'");
    let [loose, cached, damaged, large] = [blob(1, 1 << 20), blob(2, 100), blob(3, 100), blob(4, 4 << 20)];
    let in_cache = |digest: Digest, name| {
        format!("root/cache/repos/v1/content_addressable/sha256/{}/{name}", digest.short(64))
    };
    for (path, data) in [
        ("my files/sub/a b.zip".into(), &loose.1),
        ("my files/.hidden".into(), &damaged.1),
        (in_cache(cached.0, "file"), &cached.1),
        (in_cache(cached.0, "tmp-1"), &damaged.1),
        (in_cache(loose.0, "file"), &loose.1),
        (in_cache(blob(9, 9).0, "file"), &damaged.1),
        ("large".into(), &large.1),
    ] {
        std::fs::create_dir_all(farm.path(&path).parent().unwrap()).unwrap();
        std::fs::write(farm.path(&path), data).unwrap();
    }
    let import = |path| {
        let mut command = farm.command("downloads import");
        command.arg(farm.path(path));
        command
    };
    assert_eq!(output_of(&mut import("my files")), "imported 1 archive (1 MiB); the farm had 0 already");
    assert_eq!(
        json_of(&mut import("root")),
        serde_json::json!({ "imported": 1, "imported_bytes": 100, "present": 1, "failed": 1 })
    );
    assert_contains(&error_of(&mut import("root")), &["it is damaged", "1 file could not be imported"]);
    assert_contains(&error_of(&mut import("large")), &["stopped at", "large", "have no room for 4 MiB more"]);
    std::fs::write(farm.path("root/cache/repos/v1/beside.zip"), "beside").unwrap();
    std::os::unix::fs::symlink("gone", farm.path("root/cache/repos/v1/dangling")).unwrap();
    assert_eq!(
        json_of(&mut import("root/cache/repos/v1")),
        serde_json::json!({ "imported": 1, "imported_bytes": 6, "present": 2, "failed": 2 })
    );
    assert_contains(&error_of(&mut import("nowhere")), &["cannot read", "nowhere"]);
    let client = farm.client().await;
    for (digest, data) in [loose, cached] {
        assert!(fetch(&client, &["https://dead.example/a"], &[checksum(digest)]).await.unwrap() == data);
    }
    assert!(fetch(&client, &["https://dead.example/a"], &[checksum(damaged.0)]).await.is_err());
}

#[tokio::test]
async fn the_servers_proxy_is_used_for_a_name_that_only_the_proxy_knows() {
    let proxy = Site::start(vec![("a", b"text".into())]);
    let variables = vec![("http_proxy".into(), proxy.url.clone())];
    // Without the bind mount, the look-up of the name would leave this host.
    let preamble = "echo 'hosts: files' >nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf";
    let farm = Farm::start_with(variables, preamble, "server", "[downloads]\nallow = 'http://*.invalid'");
    assert_eq!(fetch(&farm.client().await, &["http://files.invalid/a"], &[]).await.unwrap(), b"text");
    assert_eq!(proxy.requests_with("GET http://files.invalid/a"), 1);
}

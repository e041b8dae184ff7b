//! Tests the HTTP cache.

use super::BACK_END;
use crate::harness::{
    http::{curl, get, put, send},
    *,
};

#[tokio::test]
async fn http_and_grpc_share_one_store() {
    let farm = BACK_END.with_size_limit("16M", "");
    let client = farm.client().await.of("a b/c");
    let url = |kind: &str, digest: Digest| format!("/a%20b/c/{kind}/{}", digest.short(64));
    for size in [0, 1, 64 << 10, (64 << 10) + 1, 3 << 20] {
        let ((up, data), (down, other)) = (blob(1, size), blob(2, size));
        let chunked =
            send(curl(&farm, "PUT", &url("cas", up)).args(["-H", "Transfer-Encoding: chunked"]), Some(&data));
        assert_eq!((chunked.code, put(&farm, &url("cas", up), &data).code), (200, 200));
        assert!(client.get(Some(&up.to_wire())).await == data);
        client.put(other.clone()).await;
        assert!(get(&farm, &url("cas", down)).body == other);
        assert_contains(
            &send(&mut curl(&farm, "HEAD", &url("cas", down)), None).text(),
            &[&format!("content-length: {size}\r"), "nosniff"],
        );

        assert_eq!(put(&farm, "/kv/a/key", &data).code, 201);
        let value = get(&farm, "/kv/a/key");
        assert!(value.code == 200 && value.body == data);
    }
    assert_eq!(get(&farm, "/other/kv/a/key").code, 404);
    output_of(&mut farm.command("cache delete --key a/key"));
    assert_eq!(get(&farm, "/kv/a/key").code, 404);

    let ((action, _), (output, data)) = (blob(3, 9), blob(4, 9));
    let result = reapi::ActionResult { stdout_digest: Some(output.to_wire()), ..Default::default() };
    assert_eq!(put(&farm, &url("ac", action), &result.encode_to_vec()).code, 200);
    assert_eq!(get(&farm, &url("ac", action)).code, 404, "its output is not there yet");
    client.put(data).await;
    assert_eq!(
        reapi::ActionResult::decode(&*get(&farm, &url("ac", action)).body).unwrap(),
        client.result(action).await.unwrap()
    );

    for (path, body, phrase) in [
        (url("cas", action), vec![1; 300_000], "does not match"),
        (url("ac", action), vec![0xFF; 9], "goes under kv/"),
        (url("ac", action), vec![0; 16 << 20], "a result may take"),
        ("/cas/abc".into(), vec![], "64 hex digits"),
        ("/kv/".into(), vec![], "a key must follow"),
        ("/kv/huge".into(), vec![0; 17 << 20], BACK_END.limit_flag()),
    ] {
        let reply = put(&farm, &path, &body);
        assert_eq!(reply.code, 400, "{path}");
        assert_contains(&reply.text(), &[phrase]);
    }
    assert_eq!(get(&farm, &url("cas", action)).code, 404);
    assert!(!send(&mut curl(&farm, "PROPFIND", "/kv/%3Cb%3E/"), None).text().contains("<b>"));
}

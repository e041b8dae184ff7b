//! Every call and route, with every role.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use headroom_client::connect::ConnectArgs;
use headroom_proto::{
    asset, bes,
    google::{bytestream, longrunning},
    v1,
};
use prost::{
    DecodeError,
    bytes::{Buf, BufMut},
    encoding::{self, DecodeContext, WireType},
};

use crate::harness::*;

/// A letter for each caller, and the arguments that make their token. The tables list those who are let in.
const CALLERS: [(char, &str); 8] = [
    ('r', "--role read --instance own"),
    ('x', "--role execute --instance own"),
    ('w', "--role write --instance own"),
    // Its pool has an action of the instance's waiting.
    ('k', "--role worker --pool busy"),
    ('i', "--role worker --pool idle"),
    ('t', "--role admin --instance own"),
    ('o', "--role read,execute,write,admin --instance other"),
    ('A', "--role admin"),
];
/// `-` has no token, and `?` a wrong one.
const ANYONE: &str = "-?rxwkitoA";
const ANY_TOKEN: &str = "rxwkitoA";
const READ_BLOBS: &str = "rxwktA";
const UPLOAD: &str = "xwktA";
const READ: &str = "rxwtA";
const WRITE: &str = "wtA";
const CLIENTS: &str = "rxwtoA";

/// Any message, encoded already. As a reply it is skipped.
#[derive(Debug, Default, Clone)]
pub struct Raw(pub Vec<u8>);

impl Message for Raw {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        encoding::skip_field(kind, tag, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {}
}

macro_rules! raw {
    ($($kind:ident)::+ { $($field:ident: $value:expr),* }) => {
        Raw({
            #[allow(clippy::needless_update, reason = "some have no other fields")]
            $($kind)::+ { $($field: $value.into(),)* ..Default::default() }.encode_to_vec()
        })
    };
}

#[rustfmt::skip]
fn calls() -> Vec<(&'static str, Raw, &'static str)> {
    let (digest, none) = (blob(1, 1).0, Raw::default);
    let upload = format!("own/uploads/u/blobs/{digest}");
    let selection = || v1::HistorySelection { instance: "own".into(), ..Default::default() };
    let [id, name, pool, sandbox] = ["00000000-0000-0000-0000-000000000001", "node", "busy", "bwrap"].map(String::from);
    let hello = v1::Hello { id, memory_backend: name.clone(), name, pool, sandbox, slots: 1, capacity_bytes: 1, ..Default::default() };
    vec![
        ("Capabilities.GetCapabilities", raw!(reapi::GetCapabilitiesRequest { instance_name: "own" }), READ_BLOBS),
        ("ContentAddressableStorage.FindMissingBlobs", raw!(reapi::FindMissingBlobsRequest { instance_name: "own" }), READ_BLOBS),
        ("ContentAddressableStorage.BatchReadBlobs", raw!(reapi::BatchReadBlobsRequest { instance_name: "own" }), READ_BLOBS),
        ("ContentAddressableStorage.GetTree", raw!(reapi::GetTreeRequest { instance_name: "own" }), READ_BLOBS),
        ("ContentAddressableStorage.BatchUpdateBlobs", raw!(reapi::BatchUpdateBlobsRequest { instance_name: "own" }), UPLOAD),
        ("ContentAddressableStorage.SplitBlob", raw!(reapi::SplitBlobRequest { instance_name: "own" }), READ_BLOBS),
        ("ContentAddressableStorage.SpliceBlob", raw!(reapi::SpliceBlobRequest { instance_name: "own" }), UPLOAD),
        // These two are not offered, and say so to anyone who is known.
        ("ContentAddressableStorage.GetChunkMapping", none(), ANY_TOKEN),
        ("ContentAddressableStorage.RegisterChunkMapping", none(), ANY_TOKEN),
        ("ByteStream.Read", raw!(bytestream::ReadRequest { resource_name: format!("own/blobs/{digest}") }), READ_BLOBS),
        ("ByteStream.Write", raw!(bytestream::WriteRequest { resource_name: &upload }), UPLOAD),
        ("ByteStream.QueryWriteStatus", raw!(bytestream::QueryWriteStatusRequest { resource_name: &upload }), UPLOAD),
        ("ActionCache.GetActionResult", raw!(reapi::GetActionResultRequest { instance_name: "own" }), READ),
        ("ActionCache.UpdateActionResult", raw!(reapi::UpdateActionResultRequest { instance_name: "own" }), WRITE),
        ("Execution.Execute", raw!(reapi::ExecuteRequest { instance_name: "own" }), "xtA"),
        ("Execution.WaitExecution", raw!(reapi::WaitExecutionRequest { name: "own/operations/1" }), "xtA"),
        ("Operations.ListOperations", raw!(longrunning::ListOperationsRequest { name: "own" }), "xtA"),
        ("Operations.GetOperation", raw!(longrunning::GetOperationRequest { name: "own/operations/1" }), "xtA"),
        ("Operations.WaitOperation", raw!(longrunning::WaitOperationRequest { name: "own/operations/1" }), "xtA"),
        ("Operations.CancelOperation", raw!(longrunning::CancelOperationRequest { name: "own/operations/1" }), "xtA"),
        ("Operations.DeleteOperation", none(), ANY_TOKEN),
        ("Workers.Join", raw!(v1::WorkerMessage { kind: v1::worker_message::Kind::Hello(hello) }), "kA"),
        ("Admin.GetStatus", raw!(v1::GetStatusRequest { instance: "own" }), READ),
        ("Admin.Explain", raw!(v1::ExplainRequest { instance: "own" }), READ),
        ("Admin.ReadOutput", raw!(v1::ReadOutputRequest { instance: "own" }), READ),
        ("Admin.Cancel", raw!(v1::CancelRequest { user: "nobody" }), "toA"),
        ("Admin.GetUsage", none(), CLIENTS),
        ("Admin.ListHistory", raw!(v1::ListHistoryRequest { selection: selection() }), READ),
        ("Admin.ImportHistory", raw!(v1::ImportHistoryRequest { instance: "own" }), "tA"),
        ("Admin.ForgetHistory", raw!(v1::ForgetHistoryRequest { selection: selection() }), "tA"),
        ("Admin.DeleteResult", raw!(v1::DeleteResultRequest { instance: "own" }), WRITE),
        ("Admin.DeleteValue", raw!(v1::DeleteValueRequest { instance: "own" }), WRITE),
        ("Admin.ClearCache", raw!(v1::ClearCacheRequest { instance: "own" }), "tA"),
        ("Admin.GetCacheStats", none(), CLIENTS),
        ("Admin.VerifyCache", none(), "A"),
        ("Admin.BackUpCache", none(), "A"),
        ("Admin.ListPools", none(), CLIENTS),
        ("Admin.AcceptPool", none(), "A"),
        ("Admin.ForgetPool", none(), "A"),
        ("Admin.Drain", raw!(v1::DrainRequest { pool: "busy" }), "kA"),
        ("Admin.CreateToken", none(), "A"),
        ("Admin.ListTokens", none(), "A"),
        ("Admin.RevokeTokens", none(), "A"),
        ("Admin.ReinstateTokens", none(), "A"),
        ("Admin.ListEvents", none(), "A"),
        ("PublishBuildEvent.PublishLifecycleEvent", raw!(bes::PublishLifecycleEventRequest { project_id: "own" }), "xwtA"),
        ("PublishBuildEvent.PublishBuildToolEventStream", raw!(bes::PublishBuildToolEventStreamRequest { project_id: "own" }), "xwtA"),
        ("Fetch.FetchBlob", raw!(asset::FetchBlobRequest { instance_name: "own" }), READ),
        ("Fetch.FetchDirectory", raw!(asset::FetchDirectoryRequest { instance_name: "own" }), READ),
        ("Push.PushBlob", raw!(asset::PushBlobRequest { instance_name: "own" }), WRITE),
        ("Push.PushDirectory", raw!(asset::PushDirectoryRequest { instance_name: "own" }), WRITE),
        ("Archives.GetArchiveStats", none(), CLIENTS),
        ("Archives.ListArchives", none(), "A"),
        ("Archives.ImportArchive", none(), "A"),
        ("Archives.DeleteArchive", none(), "A"),
        ("Images.ListImages", none(), "A"),
        ("Images.ImportImage", none(), "A"),
        ("Images.DeleteImage", none(), "A"),
        ("Logins.Greet", none(), ANYONE),
        ("Logins.LogIn", none(), ANYONE),
        ("Logins.LogOut", none(), ANY_TOKEN),
        ("Logins.WhoAmI", none(), ANY_TOKEN),
        ("Logins.Invite", none(), "A"),
        ("Logins.CreateLink", none(), CLIENTS),
        ("Health.Check", none(), ANYONE),
        ("Health.Watch", none(), ANYONE),
        ("ServerReflection.ServerReflectionInfo", none(), ANY_TOKEN),
    ]
}

const ROUTES: &[(&str, &str, &str)] = &[
    ("GET", "/healthz", ANYONE),
    ("GET", "/readyz", ANYONE),
    // Only a link lets a caller in here, and no token does.
    ("GET", "/login", ""),
    ("POST", "/logout", "-"),
    ("GET", "/elsewhere", ANY_TOKEN),
    ("GET", "/", CLIENTS),
    ("GET", "/builds", CLIENTS),
    ("GET", "/build", CLIENTS),
    ("GET", "/test", CLIENTS),
    ("GET", "/actions", CLIENTS),
    ("GET", "/action", CLIENTS),
    ("GET", "/inputs", CLIENTS),
    ("GET", "/download", CLIENTS),
    ("GET", "/advice", CLIENTS),
    ("GET", "/metrics", CLIENTS),
    ("GET", "/style.css", ANY_TOKEN),
    ("GET", "/live.js", ANY_TOKEN),
    ("GET", "/icon.svg", ANY_TOKEN),
    ("GET", "/own/ac/HASH", READ),
    ("HEAD", "/own/ac/HASH", READ),
    ("PUT", "/own/ac/HASH", WRITE),
    ("GET", "/own/cas/HASH", READ_BLOBS),
    ("HEAD", "/own/cas/HASH", READ_BLOBS),
    ("PUT", "/own/cas/HASH", UPLOAD),
    ("GET", "/own/kv/key", READ),
    ("HEAD", "/own/kv/key", READ),
    ("PROPFIND", "/own/kv/dir/", READ),
    ("PUT", "/own/kv/key", WRITE),
    ("MKCOL", "/own/kv/dir/", WRITE),
    ("DELETE", "/own/kv/key", WRITE),
];

/// By the server's own account, as `package.Service.Method`.
fn offered(farm: &Farm) -> BTreeSet<String> {
    let header = format!("authorization: Bearer {}", read_token(farm.connect.token_file.as_ref().unwrap()));
    let grpcurl = tool("grpcurl");
    let list = |service: Option<&str>| {
        output_of(
            Command::new(&grpcurl).args(["-plaintext", "-H", &header, farm.address(), "list"]).args(service),
        )
    };
    list(None)
        .lines()
        .flat_map(|service| list(Some(service)).lines().map(String::from).collect::<Vec<_>>())
        .collect()
}

async fn is_let_in(connect: &ConnectArgs, method: &str, request: Raw) -> bool {
    let (service, method) = method.rsplit_once('.').unwrap();
    let mut client = tonic::client::Grpc::new(connect.connect().await.unwrap());
    client.ready().await.unwrap();
    let (request, codec) = (
        tonic::Request::new(futures::stream::iter([request])),
        tonic_prost::ProstCodec::<Raw, Raw>::default(),
    );
    let reply = client.streaming(request, format!("/{service}/{method}").parse().unwrap(), codec).await;
    let code = async { reply?.into_inner().message().await }.await.err().map(|status| status.code());
    assert!(!matches!(code, Some(Code::Internal | Code::Unknown | Code::Unavailable)), "{method}: {code:?}");
    !matches!(code, Some(Code::Unauthenticated | Code::PermissionDenied))
}

#[tokio::test]
async fn every_call_and_route_lets_in_just_the_roles_that_it_should() {
    let farm = Farm::with_auth("server", "[pools.busy]");
    let _waiting = farm
        .client()
        .await
        .of("own")
        .start(&Job::sh("true").property("Pool", "busy").property("memory", "1G"))
        .await;
    std::fs::write(farm.path("wrong"), "headroom_0_0").unwrap();
    let mut callers: Vec<(char, Option<PathBuf>)> = vec![('-', None), ('?', Some(farm.path("wrong")))];
    callers.extend(
        CALLERS.map(|(letter, arguments)| (letter, Some(farm.token(&format!("{letter} {arguments}"))))),
    );

    let (calls, mut offered) = (calls(), offered(&farm));
    // Reflection does not describe the calls that only say that they are not offered.
    let storage = calls.iter().filter(|(name, ..)| name.starts_with("ContentAddressableStorage."));
    offered.extend(storage.map(|(name, ..)| format!("build.bazel.remote.execution.v2.{name}")));
    assert!(
        calls.iter().all(|(name, ..)| offered.iter().any(|method| method.ends_with(&format!(".{name}"))))
    );
    for method in offered {
        let row = calls.iter().find(|(name, ..)| method.ends_with(&format!(".{name}")));
        let ((_, request, expected), mut let_in) =
            (row.unwrap_or_else(|| panic!("{method} is not in the table")), String::new());
        for (letter, token_file) in callers.clone() {
            let connect = ConnectArgs { token_file, ..farm.connect.clone() };
            let_in.extend(is_let_in(&connect, &method, request.clone()).await.then_some(letter));
        }
        assert_eq!(let_in, *expected, "{method}");
    }

    for &(method, path, expected) in ROUTES {
        let path = path.replace("HASH", &blob(1, 1).0.short(64));
        let is_let_in = |(_, token): &&(char, Option<PathBuf>)| {
            let mut curl = http::curl(&farm, method, &path);
            curl.args(token.iter().flat_map(|token| ["--oauth2-bearer".into(), read_token(token)]));
            let code = http::send(&mut curl, None).code;
            assert!((200..500).contains(&code) && code != 405, "{method} {path}: {code}");
            ![401, 403].contains(&code)
        };
        assert_eq!(
            callers.iter().filter(is_let_in).map(|(letter, _)| letter).collect::<String>(),
            expected,
            "{method} {path}"
        );
    }
}

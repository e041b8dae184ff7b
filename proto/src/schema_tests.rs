//! Checks that the schema in `schema/described` matches the Rust types that really carry the messages.

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, Value};

use crate::{asset, google, reapi};

/// Returns a message with every field set, and adds the name of each field to `names`.
fn filled(descriptor: &MessageDescriptor, names: &mut Vec<String>) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        let value = match field.kind() {
            Kind::Message(inner) => Value::Message(filled(&inner, names)),
            Kind::Enum(values) => {
                Value::EnumNumber(values.values().map(|value| value.number()).max().unwrap())
            }
            Kind::String => Value::String(field.name().into()),
            Kind::Bytes => Value::Bytes(vec![0xFF].into()),
            Kind::Bool => Value::Bool(true),
            Kind::Int32 => Value::I32(field.number().cast_signed()),
            Kind::Int64 => Value::I64(i64::from(field.number()) << 32),
            other => panic!("no filler for {other:?}"),
        };
        names.push(match &value {
            Value::String(text) => format!("{}: {text:?}", field.name()),
            _ => field.name().to_owned(),
        });
        message.set_field(&field, if field.is_list() { Value::List(vec![value]) } else { value });
    }
    message
}

fn check<T: Message + Default + std::fmt::Debug>(package: &str) {
    let pool = DescriptorPool::decode(crate::DESCRIPTORS).unwrap();
    let name = format!("{package}.{}", std::any::type_name::<T>().rsplit("::").next().unwrap());
    let descriptor = pool.get_message_by_name(&name).unwrap();
    let mut names = Vec::new();
    let described = filled(&descriptor, &mut names);
    // A field with the wrong number or type fails to decode, or is lost.
    let real = T::decode(described.encode_to_vec().as_slice()).unwrap();
    assert_eq!(DynamicMessage::decode(descriptor, real.encode_to_vec().as_slice()).unwrap(), described);
    let shown = format!("{real:?}").to_lowercase().replace(": [\"", ": \"");
    for field in names {
        assert!(shown.contains(&field), "{name} lacks {field}: {shown}");
    }
}

#[test]
fn described_messages_match_the_real_types() {
    macro_rules! check_all {
        ($package:literal, $module:path: $($name:ident)*) => {{ use $module as m; $(check::<m::$name>($package);)* }};
    }
    check_all!("build.bazel.remote.execution.v2", reapi:
        GetCapabilitiesRequest ServerCapabilities FindMissingBlobsRequest FindMissingBlobsResponse
        BatchUpdateBlobsRequest BatchUpdateBlobsResponse BatchReadBlobsRequest BatchReadBlobsResponse
        SplitBlobRequest SplitBlobResponse SpliceBlobRequest SpliceBlobResponse
        GetTreeRequest GetTreeResponse GetActionResultRequest UpdateActionResultRequest ExecuteRequest
        WaitExecutionRequest ExecuteOperationMetadata ExecuteResponse Action Command Tree);
    check_all!("build.bazel.remote.asset.v1", asset:
        FetchBlobRequest FetchBlobResponse FetchDirectoryRequest FetchDirectoryResponse PushBlobRequest PushDirectoryRequest);
    check_all!("google.bytestream", google::bytestream:
        ReadRequest ReadResponse WriteRequest WriteResponse QueryWriteStatusRequest QueryWriteStatusResponse);
    check_all!("google.longrunning", google::longrunning:
        Operation ListOperationsRequest ListOperationsResponse GetOperationRequest DeleteOperationRequest
        CancelOperationRequest WaitOperationRequest);
}

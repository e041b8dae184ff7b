//! Counts the entries of a message's repeated fields before the message is decoded.
//!
//! An empty entry takes two bytes on the wire and over a hundred in memory, so a limit on a message's size does not
//! bound the memory that decoding it takes.

use std::sync::LazyLock;

use prost::encoding::{self, DecodeContext, WireType};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use crate::{Invalid, invalid, limits::MAX_MESSAGE_ENTRIES};

const REAPI: &str = "build.bazel.remote.execution.v2";

static SCHEMA: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(crate::DESCRIPTORS).unwrap_or_default());

/// The protobuf type of a message. A message of an unknown type is assumed to hold as many entries as it has room for.
pub struct MessageType(Option<MessageDescriptor>);

/// Returns true if a message of this size could hold more than [`MAX_MESSAGE_ENTRIES`] entries.
pub fn may_exceed(bytes: usize) -> bool {
    bytes / 2 > MAX_MESSAGE_ENTRIES
}

impl MessageType {
    /// Looks up a message type of the Remote Execution API by its short name, such as `Command`.
    pub fn of_reapi(name: &str) -> Self {
        Self(SCHEMA.get_message_by_name(&format!("{REAPI}.{name}")))
    }

    /// Looks up the request type of the gRPC method at `path`, which has the form `/package.Service/Method`.
    pub fn of_request(path: &str) -> Self {
        let method = path.trim_start_matches('/').split_once('/').and_then(|(service, method)| {
            SCHEMA.get_service_by_name(service)?.methods().find(|known| known.name() == method)
        });
        Self(method.map(|method| method.input()))
    }

    /// Fails if `encoded` holds too many entries. A malformed message passes, so that its decoder can report it.
    pub fn check(&self, encoded: &[u8]) -> Result<(), Invalid> {
        if count_entries(self.0.as_ref(), encoded) > MAX_MESSAGE_ENTRIES {
            return Err(invalid!(
                "a message may list {MAX_MESSAGE_ENTRIES} entries, and this one has more. Send fewer at once"
            ));
        }
        Ok(())
    }
}

/// Fails if `encoded`, a message of the Remote Execution API whose type is `name`, holds too many entries.
pub fn check(name: &str, encoded: &[u8]) -> Result<(), Invalid> {
    if may_exceed(encoded.len()) { MessageType::of_reapi(name).check(encoded) } else { Ok(()) }
}

/// Counts the entries at every depth, and stops once the limit is passed. The recursion ends because no message in the
/// schema contains its own type.
fn count_entries(descriptor: Option<&MessageDescriptor>, mut encoded: &[u8]) -> usize {
    let Some(descriptor) = descriptor else { return encoded.len() / 2 };
    let mut entries = 0;
    while entries <= MAX_MESSAGE_ENTRIES
        && let Ok((tag, wire_type)) = encoding::decode_key(&mut encoded)
    {
        if wire_type != WireType::LengthDelimited {
            if encoding::skip_field(wire_type, tag, &mut encoded, DecodeContext::default()).is_err() {
                break;
            }
            continue;
        }
        let length = prost::decode_length_delimiter(&mut encoded).ok();
        let Some(value) = length.and_then(|length| encoded.split_off(..length)) else { break };
        entries += match descriptor.get_field(tag) {
            None => 1 + count_entries(None, value),
            Some(field) => {
                let nested = if let Kind::Message(inner) = field.kind() {
                    count_entries(Some(&inner), value)
                } else {
                    0
                };
                usize::from(field.is_list() || field.is_map()) + nested
            }
        };
    }
    entries
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::reapi;

    #[test]
    fn entries_count_at_any_depth_and_data_does_not() {
        let result = |files: usize, properties: usize, data: usize| {
            let properties = vec![reapi::NodeProperty::default(); properties];
            let node_properties = Some(reapi::NodeProperties { properties, ..Default::default() });
            let mut output_files = vec![reapi::OutputFile::default(); files];
            // These bytes would read as empty entries.
            output_files.push(reapi::OutputFile {
                node_properties,
                contents: [18, 0].repeat(data),
                ..Default::default()
            });
            let action_result = Some(reapi::ActionResult { output_files, ..Default::default() });
            let request = reapi::UpdateActionResultRequest { action_result, ..Default::default() };
            MessageType::of_request(&format!("/{REAPI}.ActionCache/UpdateActionResult"))
                .check(&request.encode_to_vec())
        };
        assert!(result(MAX_MESSAGE_ENTRIES - 2, 0, 4 * MAX_MESSAGE_ENTRIES).is_ok());
        assert!(result(MAX_MESSAGE_ENTRIES, 0, 0).is_err());
        assert!(result(0, MAX_MESSAGE_ENTRIES, 0).is_err());
    }

    #[test]
    #[allow(deprecated, reason = "Bazel 6 sends it")]
    fn the_long_names_of_a_commands_old_fields_count_once_each() {
        let command = reapi::Command { output_files: vec!["x".repeat(300); 20_000], ..Default::default() };
        assert!(check("Command", &command.encode_to_vec()).is_ok());
    }
}

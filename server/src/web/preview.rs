//! Shows the start and the end of an input file or a log within a page.

use headroom_proto::{ByteSize, Digest, DigestFunction, v1};
use maud::{Markup, html};
use tonic::Status;

use super::request::PageRequest;
use crate::{http::OrStatus, invocations::plain_text};

/// A preview shows this much of each end of a longer text.
const PREVIEW_END_BYTES: u64 = 64 * 1024;

/// Returns the digest of what the action printed to `stream`, or `None` if it printed nothing there.
pub fn log_digest(record: &v1::ActionRecord, stream: &str) -> Option<Digest> {
    let (_, digest) = [("stdout", &record.stdout_digest), ("stderr", &record.stderr_digest)]
        .into_iter()
        .find(|(name, _)| *name == stream)?;
    DigestFunction::from_wire(record.digest_function).ok()?.parse_text(digest)
}

/// Renders a blob's text without colours, and a link to the address `download`.
pub async fn preview(
    request: &PageRequest,
    instance: &str,
    digest: Digest,
    download: &str,
) -> Result<Markup, Status> {
    let Some(reader) = request.store.reader(&instance.parse()?, digest).await.or_status()? else {
        return Ok(html! { p.empty { "It is no longer in the store." } });
    };
    let (head, tail) = if digest.size > 2 * PREVIEW_END_BYTES {
        (PREVIEW_END_BYTES, PREVIEW_END_BYTES)
    } else {
        (digest.size, 0)
    };
    let mut ends = Vec::new();
    for (offset, length) in
        [(0, head), (digest.size - tail, tail)].into_iter().filter(|(_, length)| *length > 0)
    {
        ends.push(reader.read_at(offset, length.try_into().unwrap_or(0)).await.or_status()?);
    }
    Ok(html! {
        @if ends.iter().any(|end| end.contains(&0)) {
            p.empty { "It is not text." }
        } @else {
            @for (index, end) in ends.iter().enumerate() {
                @if index > 0 { p.dim { (ByteSize(digest.size - head - tail)) " is left out here." } }
                pre.text { (plain_text(end)) }
            }
        }
        p.pager { a href=(download) download=(file_name(request)) { "Download " (ByteSize(digest.size)) } }
    })
}

fn file_name(request: &PageRequest) -> &str {
    request.parameter("path").rsplit('/').find(|name| !name.is_empty()).unwrap_or("output.txt")
}

//! A browser for an action's inputs, and the contents of its files and logs.

use headroom_proto::{ByteSize, Digest, DigestFunction, directory::Node, limits, quoted, v1};
use headroom_support::text;
use maud::{Markup, html};
use tonic::Status;

use super::{
    Page, Visit,
    layout::{self, Refresh},
    parts::{action_link, link, pager, path},
};
use crate::{
    http,
    http::OrStatus,
    invocations::{Definition, directory, readable},
};

const EACH: usize = 200;
/// Of a longer text, this much of each end is shown.
const END_BYTES: u64 = 64 * 1024;

pub async fn page(visit: Visit) -> Page {
    let (_, record) = visit.action().await?;
    let names: Vec<_> = visit.parameter("path").split('/').filter(|name| !name.is_empty()).collect();
    let to = |page, names: &[&str]| link(page, &[("id", &record.id), ("path", &names.join("/"))]);
    let contents = match find(&visit, &record).await? {
        Node::File { digest, .. } => preview(&visit, &record, digest, &to("download", &names)).await?,
        Node::Symlink(target) => html! { p { "It is a link to " code { (text::one_line(&target)) } "." } },
        Node::Directory(digest) => {
            let entries =
                directory(&visit.store, &record.instance.parse()?, digest).await.ok_or_else(gone)?;
            let is_directory = |(_, node): &(_, &Node)| matches!(node, Node::Directory(_));
            let sorted = entries
                .iter()
                .filter(is_directory)
                .chain(entries.iter().filter(|entry| !is_directory(entry)));
            html! {
                @if entries.is_empty() { p.empty { "It is empty." } } @else {
                    table.inputs {
                        tr { th.wide { "Name" } th.number { "Size" } th { "Digest" } }
                        @for (name, node) in sorted.skip(visit.skipped()).take(EACH) {
                            (entry(name, node, &to("inputs", &[&names[..], &[name]].concat())))
                        }
                    }
                }
                (pager("inputs", &[("id", &record.id), ("path", &names.join("/"))], visit.skipped(), EACH, entries.len()))
            }
        }
    };
    let body = html! {
        h1 { "Inputs" }
        p.dim.wrap { "Of " a href=(action_link(&record.id)) { (path(&record.name)) } }
        section {
            p.trail {
                a href=(to("inputs", &[])) { "root" }
                @for (index, name) in names.iter().enumerate() { " / " a href=(to("inputs", &names[..=index])) { (text::one_line(name)) } }
            }
            (contents)
        }
    };
    Ok(layout::page("Actions", "Inputs", Refresh::Never, &body))
}

fn entry(name: &str, node: &Node, link: &str) -> Markup {
    html! {
        tr {
            @let name = text::one_line(name);
            @match node {
                Node::Directory(digest) => { td.wide { a href=(link) { (name) "/" } } td {} td { code.dim { (digest.short(10)) } } }
                Node::File { digest, .. } => {
                    td.wide { a href=(link) { (name) } }
                    td.number { (ByteSize(digest.size)) }
                    td { code.dim { (digest.short(10)) } }
                }
                Node::Symlink(target) => { td.wide { (name) span.dim { " → " (text::one_line(target)) } } td {} td {} }
            }
        }
    }
}

/// The whole of an input, or of the `log` that is named.
pub async fn download(visit: Visit) -> Page {
    let (_, record) = visit.action().await?;
    let digest = match log(&record, visit.parameter("log")) {
        Some(digest) => digest,
        None => match find(&visit, &record).await? {
            Node::File { digest, .. } => digest,
            _ => return Err(Status::not_found("that is not a file")),
        },
    };
    http::send_blob(
        visit.store.reader(&record.instance.parse()?, digest).await.or_status()?.ok_or_else(gone)?,
    )
    .await
}

/// `None` if the action printed nothing to `stream`.
pub fn log(record: &v1::ActionRecord, stream: &str) -> Option<Digest> {
    let (_, digest) = [("stdout", &record.stdout_digest), ("stderr", &record.stderr_digest)]
        .into_iter()
        .find(|(name, _)| *name == stream)?;
    DigestFunction::from_wire(record.digest_function).ok()?.parse_text(digest)
}

/// A blob's text, less any colours.
pub async fn preview(
    visit: &Visit,
    record: &v1::ActionRecord,
    digest: Digest,
    download: &str,
) -> Result<Markup, Status> {
    let Some(reader) = visit.store.reader(&record.instance.parse()?, digest).await.or_status()? else {
        return Ok(html! { p.empty { "It is no longer in the store." } });
    };
    let (head, tail) = if digest.size > 2 * END_BYTES { (END_BYTES, END_BYTES) } else { (digest.size, 0) };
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
                pre.text { (readable(end)) }
            }
        }
        p.pager { a href=(download) download=(file_name(visit)) { "Download " (ByteSize(digest.size)) } }
    })
}

fn file_name(visit: &Visit) -> &str {
    visit.parameter("path").rsplit('/').find(|name| !name.is_empty()).unwrap_or("output.txt")
}

/// What is at `path` in the action's inputs.
async fn find(visit: &Visit, record: &v1::ActionRecord) -> Result<Node, Status> {
    let (instance, path) = (record.instance.parse()?, visit.parameter("path"));
    let absent = || Status::not_found(format!("the action has no input {}", quoted(path)));
    let mut node = Node::Directory(Definition::of(&visit.store, record).await.ok_or_else(gone)?.input_root);
    for (depth, name) in path.split('/').filter(|name| !name.is_empty()).enumerate() {
        let (Node::Directory(digest), 0..=limits::TREE_DEPTH) = (node, depth) else { return Err(absent()) };
        node = directory(&visit.store, &instance, digest)
            .await
            .ok_or_else(gone)?
            .remove(name)
            .ok_or_else(absent)?;
    }
    Ok(node)
}

fn gone() -> Status {
    Status::not_found(
        "the store does not have that. It has been evicted, or the client ran the action itself and uploaded no inputs",
    )
}

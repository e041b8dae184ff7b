//! The page that browses an action's inputs, and the download of its inputs and logs.

use headroom_proto::{ByteSize, directory::Node, limits, quoted, v1};
use headroom_support::text;
use maud::{Markup, html};
use tonic::Status;

use super::{
    components::{action_link, link, pager, path},
    layout::{self, Refresh},
    preview::{log_digest, preview},
    request::{PageRequest, PageResult},
};
use crate::{
    http::{self, OrStatus},
    invocations::{ActionDefinition, read_directory},
};

const PAGE_SIZE: usize = 200;

pub async fn page(request: PageRequest) -> PageResult {
    let (_, record) = request.action().await?;
    let names: Vec<_> = request.parameter("path").split('/').filter(|name| !name.is_empty()).collect();
    let link_to = |page, names: &[&str]| link(page, &[("id", &record.id), ("path", &names.join("/"))]);
    let contents = match find_input(&request, &record).await? {
        Node::File { digest, .. } => {
            preview(&request, &record.instance, digest, &link_to("download", &names)).await?
        }
        Node::Symlink(target) => html! { p { "It is a link to " code { (text::one_line(&target)) } "." } },
        Node::Directory(digest) => {
            let entries = read_directory(&request.store, &record.instance.parse()?, digest)
                .await
                .ok_or_else(not_in_store)?;
            let is_directory = |(_, node): &(_, &Node)| matches!(node, Node::Directory(_));
            let sorted = entries
                .iter()
                .filter(is_directory)
                .chain(entries.iter().filter(|entry| !is_directory(entry)));
            html! {
                @if entries.is_empty() { p.empty { "It is empty." } } @else {
                    table.inputs {
                        tr { th.wide { "Name" } th.number { "Size" } th { "Digest" } }
                        @for (name, node) in sorted.skip(request.offset()).take(PAGE_SIZE) {
                            (entry_row(name, node, &link_to("inputs", &[&names[..], &[name]].concat())))
                        }
                    }
                }
                (pager("inputs", &[("id", &record.id), ("path", &names.join("/"))], request.offset(), PAGE_SIZE, entries.len()))
            }
        }
    };
    let body = html! {
        h1 { "Inputs" }
        p.dim.wrap { "Of " a href=(action_link(&record.id)) { (path(&record.name)) } }
        section {
            p.trail {
                a href=(link_to("inputs", &[])) { "root" }
                @for (index, name) in names.iter().enumerate() { " / " a href=(link_to("inputs", &names[..=index])) { (text::one_line(name)) } }
            }
            (contents)
        }
    };
    Ok(layout::page(&request.frame, "Actions", "Inputs", Refresh::Never, &body))
}

fn entry_row(name: &str, node: &Node, link: &str) -> Markup {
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

/// Sends the whole of the log that the parameter `log` names, or else of the input at `path`.
pub async fn download(request: PageRequest) -> PageResult {
    let (_, record) = request.action().await?;
    let digest = match log_digest(&record, request.parameter("log")) {
        Some(digest) => digest,
        None => match find_input(&request, &record).await? {
            Node::File { digest, .. } => digest,
            _ => return Err(Status::not_found("that is not a file")),
        },
    };
    http::send_blob(
        request
            .store
            .reader(&record.instance.parse()?, digest)
            .await
            .or_status()?
            .ok_or_else(not_in_store)?,
    )
    .await
}

/// Returns the input of the action that the parameter `path` names.
async fn find_input(request: &PageRequest, record: &v1::ActionRecord) -> Result<Node, Status> {
    let (instance, path) = (record.instance.parse()?, request.parameter("path"));
    let absent = || Status::not_found(format!("the action has no input {}", quoted(path)));
    let mut node = Node::Directory(
        ActionDefinition::of(&request.store, record).await.ok_or_else(not_in_store)?.input_root,
    );
    for (depth, name) in path.split('/').filter(|name| !name.is_empty()).enumerate() {
        let (Node::Directory(digest), 0..=limits::MAX_TREE_DEPTH) = (node, depth) else {
            return Err(absent());
        };
        node = read_directory(&request.store, &instance, digest)
            .await
            .ok_or_else(not_in_store)?
            .remove(name)
            .ok_or_else(absent)?;
    }
    Ok(node)
}

fn not_in_store() -> Status {
    Status::not_found(
        "the store does not have that. It has been evicted, or the client ran the action itself and uploaded no inputs",
    )
}

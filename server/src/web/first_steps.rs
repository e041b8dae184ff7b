//! Gives the commands that take an empty farm to its first build, with this farm's address and the caller's kind of token.

use maud::{Markup, html};

use super::request::PageRequest;
use crate::auth::TokenKind;

/// Renders the commands that start a worker in `pool`.
pub fn start_a_worker(request: &PageRequest, pool: &str) -> Markup {
    let worker = format!("headroom worker --server {} --pool {}", quote(&request.server), quote(pool));
    html! {
        @if request.caller.token.is_none() {
            p { "No worker is connected. Start one:" } pre.command { (worker) }
        } @else if request.caller.is_operator() {
            p { "No worker is connected. Make a token for the workers, copy it to their hosts, and start them." (own_token_note(request)) }
            pre.command {
                "headroom token create nodes --role worker --pool " (quote(pool)) " --output nodes.token " (connection_flags(request)) "\n"
                (worker) " --token-file nodes.token"
            }
        } @else {
            p { "No worker is connected. Ask the farm's operator to start one." }
        }
    }
}

/// Renders the commands that set a workspace up, and build it.
pub fn build(request: &PageRequest) -> Markup {
    let instance = request.caller.identity().default_instance;
    html! {
        p { "There has been no build yet. Run these commands in your Bazel workspace." (own_token_note(request)) }
        pre.command {
            "headroom init " (connection_flags(request)) @if !instance.is_empty() { " --instance " (quote(&instance)) } "\n"
            "bazel build --config=headroom //..."
        }
    }
}

/// Returns whether the caller has a token that the commands would not find in a saved login.
fn needs_token_file(request: &PageRequest) -> bool {
    request.caller.token.as_ref().is_some_and(|token| TokenKind::of(token) != Some(TokenKind::Login))
}

fn connection_flags(request: &PageRequest) -> String {
    format!(
        "--server {}{}",
        quote(&request.server),
        if needs_token_file(request) { " --token-file ~/headroom.token" } else { "" }
    )
}

fn own_token_note(request: &PageRequest) -> Markup {
    html! { @if needs_token_file(request) { " First save your own token in " code { "~/headroom.token" } "." } }
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

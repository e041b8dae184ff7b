//! Wraps the body of every page in the same head, navigation and HTTP headers.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use headroom_support::text;
use maud::{DOCTYPE, Markup, html};
use tonic::Status;

use super::components::{prose, sentence};
use crate::http;

/// This policy lets the browser run and load only this server's own files, in case a template fails to escape a user's
/// text.
const CSP: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const TABS: [(&str, &str); 4] =
    [("Farm", "./"), ("Builds", "builds"), ("Actions", "actions"), ("Advice", "advice")];

/// The number of seconds after which the browser asks for the page again.
#[derive(Clone, Copy)]
pub enum Refresh {
    Never = 0,
    Often = 1,
    Seldom = 15,
}

/// What the head of every page shows of the request.
#[derive(Default)]
pub struct Frame {
    /// The caller's name, on a farm that has users.
    pub user: String,
    pub can_sign_out: bool,
    /// The text in the search box.
    pub search: String,
    /// The relative URL of the front page, if the request's path lies deeper than that of a page.
    pub root: String,
}

/// Returns a whole page around `body`, with `tab` marked in the navigation.
pub fn page(frame: &Frame, tab: &str, title: &str, refresh: Refresh, body: &Markup) -> Response {
    let to = |path: &str| format!("{}{path}", frame.root);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Headroom" }
                link rel="icon" href=(to("icon.svg"));
                link rel="stylesheet" href=(to("style.css"));
                script defer src=(to("live.js")) {}
            }
            body {
                header {
                    a.brand href=(to("./")) { img src=(to("icon.svg")) alt="" width="22" height="22"; "Headroom" }
                    nav { @for (name, path) in TABS { a href=(to(path)) aria-current=[(name == tab).then_some("page")] { (name) } } }
                    form action=(to("actions")) role="search" {
                        input type="search" name="q" value=(frame.search) placeholder="File, target, build or digest" aria-label="Search";
                    }
                    @if !frame.user.is_empty() {
                        form #user action=(to("logout")) method="post" {
                            span.wrap { (text::one_line(&frame.user)) } @if frame.can_sign_out { " " button { "Sign out" } }
                        }
                    }
                }
                p #stale .notice.bad hidden role="status" {}
                main data-refresh=(refresh as u8) { (body) }
            }
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, CSP),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, page.into_string()).into_response()
}

/// Returns a page that shows `status`, with the matching HTTP code.
pub fn error_page(frame: &Frame, status: &Status) -> Response {
    let code = http::http_code(status.code());
    let title = code.canonical_reason().unwrap_or("Error");
    let body = html! { h1 { (title) } p.notice { (prose(&sentence(status.message()))) } };
    let mut response = (code, page(frame, "", title, Refresh::Never, &body)).into_response();
    response.extensions_mut().insert(status.code());
    response
}

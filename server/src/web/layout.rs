//! What every page has around it.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use tonic::Status;

use crate::http;

/// Templates escape users' text. Should one fail to, the browser still runs and loads nothing but our own.
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const TABS: [(&str, &str); 4] =
    [("Farm", "./"), ("Builds", "builds"), ("Actions", "actions"), ("Advice", "advice")];

/// How many seconds pass before the browser asks for the page again.
#[derive(Clone, Copy)]
pub enum Refresh {
    Never = 0,
    Often = 1,
    Seldom = 15,
}

pub fn page(tab: &str, title: &str, refresh: Refresh, body: &Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Headroom" }
                link rel="icon" href="icon.svg";
                link rel="stylesheet" href="style.css";
                script defer src="live.js" {}
            }
            body {
                header {
                    a.brand href="./" { img src="icon.svg" alt="" width="22" height="22"; "Headroom" }
                    nav { @for (name, path) in TABS { a href=(path) aria-current=[(name == tab).then_some("page")] { (name) } } }
                    form action="actions" role="search" {
                        input type="search" name="q" placeholder="File, target or digest" aria-label="Search for actions";
                    }
                }
                p #stale .notice.bad hidden role="status" {}
                main data-refresh=(refresh as u8) { (body) }
            }
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, page.into_string()).into_response()
}

pub fn refusal(status: &Status) -> Response {
    let code = http::http_code(status.code());
    let title = code.canonical_reason().unwrap_or("Error");
    let body = html! { h1 { (title) } p.notice { (super::parts::sentence(status.message())) } };
    let mut response = (code, page("", title, Refresh::Never, &body)).into_response();
    response.extensions_mut().insert(status.code());
    response
}

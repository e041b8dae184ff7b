//! What a server that answers for the cache has to tell the scheduler, and to ask it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, to_bytes},
    extract::Request,
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use headroom_proto::{Instance, PoolName, v1};
use headroom_store::Origin;
use prost::Message;
use tonic::Status;

use super::{Holder, Leader, Office, vacancy};
use crate::{activity::Asker, auth::Grant, execution};

pub const PATH: &str = "/peer";
/// Of each kind. More are dropped, which costs only the pages' counts.
const MAX_NOTES: usize = 2048;
const CALL_BYTES: usize = 32 << 20;
/// How long the scheduler's word that a pool has work for an instance stands.
const VISIT_TRUSTED: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Notes {
    /// Hits and misses.
    lookups: HashMap<Asker, (u64, u64)>,
    uploads: Vec<Note>,
    visits: HashMap<(Vec<PoolName>, Instance), Instant>,
}

/// Servers of different releases exchange this. The answer is 200 if one of `pools` has work for `instance`, or if
/// a result from `origin` still stands, and otherwise 204.
#[derive(Message)]
struct Call {
    #[prost(message, repeated, tag = "1")]
    notes: Vec<Note>,
    #[prost(string, repeated, tag = "2")]
    pools: Vec<String>,
    #[prost(string, tag = "3")]
    instance: String,
    #[prost(message, optional, tag = "4")]
    origin: Option<Origin>,
}

#[derive(Message)]
struct Note {
    #[prost(string, tag = "1")]
    user: String,
    #[prost(string, tag = "2")]
    instance: String,
    #[prost(string, tag = "3")]
    invocation: String,
    #[prost(string, tag = "4")]
    tool: String,
    #[prost(uint64, tag = "5")]
    hits: u64,
    #[prost(uint64, tag = "6")]
    misses: u64,
    #[prost(message, optional, tag = "7")]
    upload: Option<v1::ActionRecord>,
}

impl Note {
    fn from(Asker { user, instance, invocation, tool }: &Asker) -> Self {
        Self {
            user: user.to_string(),
            instance: instance.as_str().into(),
            invocation: invocation.to_string(),
            tool: tool.clone(),
            ..Self::default()
        }
    }
}

impl Office {
    pub fn count_lookup(&self, asker: &Asker, is_hit: bool) {
        let (hits, misses) = (is_hit.into(), (!is_hit).into());
        if let Some(term) = self.term() {
            return term.farm.count_lookups(asker, hits, misses);
        }
        let lookups = &mut self.notes.lock().lookups;
        if lookups.len() < MAX_NOTES || lookups.contains_key(asker) {
            let counts = lookups.entry(asker.clone()).or_default();
            *counts = (counts.0 + hits, counts.1 + misses);
        }
    }

    pub fn count_upload(&self, asker: &Asker, record: v1::ActionRecord) {
        if let Some(term) = self.term() {
            return term.farm.count_upload(asker, record);
        }
        let uploads = &mut self.notes.lock().uploads;
        if uploads.len() < MAX_NOTES {
            uploads.push(Note { upload: Some(record), ..Note::from(asker) });
        }
    }

    /// Whether one of a worker's pools has an action of `instance` queued or running.
    pub async fn has_work(&self, worker: &Grant, instance: &Instance) -> Result<bool, Status> {
        let leader = match self.settled().await {
            Holder::Own(term) => {
                return Ok(worker.pools.iter().any(|pool| term.farm.is_working_for(pool, instance)));
            }
            Holder::Other(leader) => leader,
            Holder::Vacant(why) => return Err(vacancy(&why)),
        };
        let (visit, now) = ((worker.pools.clone(), instance.clone()), Instant::now());
        if self.notes.lock().visits.get(&visit).is_some_and(|since| now < *since + VISIT_TRUSTED) {
            return Ok(true);
        }
        let pools = worker.pools.iter().map(PoolName::to_string).collect();
        let has_work =
            self.call(&leader, Call { pools, instance: instance.as_str().into(), ..Call::default() }).await?;
        let visits = &mut self.notes.lock().visits;
        if visits.len() >= MAX_NOTES {
            visits.clear();
        }
        visits.extend(has_work.then_some((visit, now)));
        Ok(has_work)
    }

    /// Has the scheduler check a result's host files. While there is none, the pool counts as having no workers.
    pub(super) async fn is_current(&self, origin: Origin) -> bool {
        let answer = match self.settled().await {
            Holder::Own(term) => return term.farm.is_current(origin).await,
            Holder::Other(leader) => {
                self.call(&leader, Call { origin: Some(origin.clone()), ..Call::default() }).await.ok()
            }
            Holder::Vacant(_) => None,
        };
        answer.unwrap_or_else(|| execution::was_current(&self.pools.borrow(), &origin, 0))
    }

    pub(super) async fn send_notes(&self) {
        let take = || {
            let Notes { lookups, uploads, .. } = &mut *self.notes.lock();
            let lookups =
                lookups.drain().map(|(asker, (hits, misses))| Note { hits, misses, ..Note::from(&asker) });
            Call { notes: lookups.chain(uploads.drain(..)).collect(), ..Call::default() }
        };
        match self.holder() {
            Holder::Own(_) => _ = self.answer(take()),
            Holder::Other(leader) => {
                let call = take();
                if !call.notes.is_empty() {
                    _ = self.call(&leader, call).await;
                }
            }
            Holder::Vacant(_) => {}
        }
    }

    async fn call(&self, leader: &Arc<Leader>, call: Call) -> Result<bool, Status> {
        let mut request = Request::new(Body::from(call.encode_to_vec()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(PATH));
        match self.ask(leader, leader.send(request)).await?.status() {
            StatusCode::OK => Ok(true),
            StatusCode::NO_CONTENT => Ok(false),
            _ => Err(Status::unavailable("the scheduler has changed. Try again")),
        }
    }

    pub(super) async fn hear_peer(&self, body: Body) -> Response {
        let call = to_bytes(body, CALL_BYTES).await.ok().and_then(|encoded| Call::decode(encoded).ok());
        let code = match (call, self.farm()) {
            (None, _) => StatusCode::BAD_REQUEST,
            (Some(Call { origin: Some(origin), .. }), Ok(farm)) => yes_or_no(farm.is_current(origin).await),
            (Some(call), _) => self.answer(call),
        };
        code.into_response()
    }

    fn answer(&self, Call { notes, pools, instance, .. }: Call) -> StatusCode {
        let Ok(farm) = self.farm() else { return StatusCode::SERVICE_UNAVAILABLE };
        for Note { user, instance, invocation, tool, hits, misses, upload } in notes {
            let Ok(instance) = instance.parse() else { continue };
            let asker = Asker { user: user.into(), instance, invocation: invocation.into(), tool };
            match upload {
                Some(record) => farm.count_upload(&asker, record),
                None => farm.count_lookups(&asker, hits, misses),
            }
        }
        let mut pools = pools.iter().flat_map(|pool| pool.parse());
        let has_work =
            instance.parse().is_ok_and(|instance| pools.any(|pool| farm.is_working_for(&pool, &instance)));
        yes_or_no(has_work)
    }
}

fn yes_or_no(answer: bool) -> StatusCode {
    if answer { StatusCode::OK } else { StatusCode::NO_CONTENT }
}

//! The one call that a follower makes to the leader on its own behalf.
//!
//! A follower answers for the cache, so it tells the leader of look-ups and uploads. It also asks the leader whether
//! a worker has work for an instance, and whether a result is still valid.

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

use super::{Cluster, Leader, leader_changed, remote_leader::RemoteLeader};
use crate::{
    auth::Grant,
    execution::{self, CachedResult},
    invocations::RequestContext,
    usage::Hits,
};

/// A follower posts its calls to this path.
pub const PEER_RPC_PATH: &str = "/peer";
/// Each collection in [`State`] holds this many entries. Further events are dropped, which only makes the pages'
/// counts too low.
const MAX_ENTRIES: usize = 2048;
const MAX_CALL_BYTES: usize = 32 << 20;
/// A follower remembers for this long the leader's answer that a pool has work for an instance.
const HAS_WORK_LIFETIME: Duration = Duration::from_secs(2);

/// The events that a follower has yet to send, and the answers that it remembers.
#[derive(Default)]
pub struct State {
    /// These are the hits on each pool's results, and the misses.
    lookups: HashMap<(RequestContext, String), (Hits, u64)>,
    others: Vec<CacheEvent>,
    has_work_since: HashMap<(Vec<PoolName>, Instance), Instant>,
}

/// The body of a call. The answer is 200 if one of `pools` has work for `instance`, or if a result from `origin` is
/// still valid, and otherwise 204. Servers of different releases exchange this message, so its tags must stay.
#[derive(Message)]
struct Call {
    #[prost(message, repeated, tag = "1")]
    events: Vec<CacheEvent>,
    #[prost(string, repeated, tag = "2")]
    pools: Vec<String>,
    #[prost(string, tag = "3")]
    instance: String,
    #[prost(message, optional, tag = "4")]
    origin: Option<Origin>,
    /// This build asks for the result.
    #[prost(string, tag = "5")]
    invocation: String,
}

/// Tells of one build's look-ups in the action cache, of one result that it uploaded, or of an entry for the admin log.
#[derive(Message)]
struct CacheEvent {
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
    #[prost(string, optional, tag = "8")]
    logged: Option<String>,
    /// The hits were on results of this pool, and saved this much time.
    #[prost(string, tag = "9")]
    pool: String,
    #[prost(uint64, tag = "10")]
    saved_ms: u64,
}

impl CacheEvent {
    fn from(RequestContext { user, instance, invocation, tool }: &RequestContext) -> Self {
        Self {
            user: user.to_string(),
            instance: instance.as_str().into(),
            invocation: invocation.to_string(),
            tool: tool.clone(),
            ..Self::default()
        }
    }
}

impl Cluster {
    /// Counts a look-up in the action cache, now on the leader or later from a follower.
    pub fn count_lookup(&self, context: &RequestContext, found: Option<&CachedResult>) {
        let (pool, hits, misses) =
            found.map_or(("", Hits::default(), 1), |hit| (&hit.pool, Hits::on(&hit.result), 0));
        if let Some(term) = self.term() {
            return term.execution.count_lookups(context, pool, hits, misses);
        }
        let (lookups, key) = (&mut self.peer_rpc.lock().lookups, (context.clone(), pool.to_owned()));
        if lookups.len() < MAX_ENTRIES || lookups.contains_key(&key) {
            let (all_hits, all_misses) = lookups.entry(key).or_default();
            all_hits.count += hits.count;
            all_hits.saved_ms += hits.saved_ms;
            *all_misses += misses;
        }
    }

    /// Records an action that a client ran itself, now on the leader or later from a follower.
    pub fn count_upload(&self, context: &RequestContext, record: v1::ActionRecord) {
        if let Some(term) = self.term() {
            return term.execution.count_upload(context, record);
        }
        self.send_later(CacheEvent { upload: Some(record), ..CacheEvent::from(context) });
    }

    /// Records in the admin log that `caller` has done `what`, now on the leader or later from a follower.
    pub async fn log_change(&self, caller: &Grant, what: String) {
        if let Some(term) = self.term() {
            return term.admin_log.record(caller, &what).await;
        }
        self.send_later(CacheEvent {
            user: caller.user.to_string(),
            logged: Some(what),
            ..CacheEvent::default()
        });
    }

    fn send_later(&self, event: CacheEvent) {
        let others = &mut self.peer_rpc.lock().others;
        if others.len() < MAX_ENTRIES {
            others.push(event);
        }
    }

    /// Returns whether one of a worker's pools has an action of `instance` queued or running.
    pub async fn has_work(&self, worker: &Grant, instance: &Instance) -> Result<bool, Status> {
        let leader = match self.leader().await? {
            Leader::Local(term) => {
                return Ok(worker.pools.iter().any(|pool| term.execution.is_working_for(pool, instance)));
            }
            Leader::Remote(leader) => leader,
        };
        let (key, now) = ((worker.pools.clone(), instance.clone()), Instant::now());
        if self.peer_rpc.lock().has_work_since.get(&key).is_some_and(|since| now < *since + HAS_WORK_LIFETIME)
        {
            return Ok(true);
        }
        let pools = worker.pools.iter().map(PoolName::to_string).collect();
        let has_work =
            self.call(&leader, Call { pools, instance: instance.as_str().into(), ..Call::default() }).await?;
        let has_work_since = &mut self.peer_rpc.lock().has_work_since;
        if has_work_since.len() >= MAX_ENTRIES {
            has_work_since.clear();
        }
        has_work_since.extend(has_work.then_some((key, now)));
        Ok(has_work)
    }

    /// Has the leader check a result's host files. While there is no leader, the pool counts as having no workers.
    pub(super) async fn is_current(&self, origin: Origin, invocation: &str) -> bool {
        let answer = match self.leader().await {
            Ok(Leader::Local(term)) => return term.execution.is_current(origin, invocation).await,
            Ok(Leader::Remote(leader)) => {
                let call =
                    Call { origin: Some(origin.clone()), invocation: invocation.into(), ..Call::default() };
                self.call(&leader, call).await.ok()
            }
            Err(_) => None,
        };
        // Only the leader knows which digest an image's name stands for.
        answer.unwrap_or_else(|| {
            origin.image.is_empty() && execution::was_current(&self.pools.borrow(), &origin, 0)
        })
    }

    /// Sends the waiting events to the leader. Events that fail to arrive are dropped.
    pub(super) async fn send_cache_events(&self) {
        let take = || {
            let State { lookups, others, .. } = &mut *self.peer_rpc.lock();
            let lookups = lookups.drain().map(|((context, pool), (Hits { count, saved_ms }, misses))| {
                CacheEvent { hits: count, saved_ms, pool, misses, ..CacheEvent::from(&context) }
            });
            Call { events: lookups.chain(others.drain(..)).collect(), ..Call::default() }
        };
        match self.leadership() {
            Ok(Leader::Local(_)) => _ = self.answer(take()).await,
            Ok(Leader::Remote(leader)) => {
                let call = take();
                if !call.events.is_empty() {
                    _ = self.call(&leader, call).await;
                }
            }
            Err(_) => {}
        }
    }

    async fn call(&self, leader: &Arc<RemoteLeader>, call: Call) -> Result<bool, Status> {
        let mut request = Request::new(Body::from(call.encode_to_vec()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(PEER_RPC_PATH));
        match self.send_to(leader, request).await?.status() {
            StatusCode::OK => Ok(true),
            StatusCode::NO_CONTENT => Ok(false),
            _ => Err(leader_changed()),
        }
    }

    /// Answers a follower's call on the leader.
    pub async fn serve_peer_rpc(&self, body: Body) -> Response {
        let call = to_bytes(body, MAX_CALL_BYTES).await.ok().and_then(|encoded| Call::decode(encoded).ok());
        let code = match (call, self.execution()) {
            (None, _) => StatusCode::BAD_REQUEST,
            (Some(Call { origin: Some(origin), invocation, .. }), Ok(execution)) => {
                yes_or_no(execution.is_current(origin, &invocation).await)
            }
            (Some(call), _) => self.answer(call).await,
        };
        code.into_response()
    }

    async fn answer(&self, Call { events, pools, instance, .. }: Call) -> StatusCode {
        let Ok(execution) = self.execution() else { return StatusCode::SERVICE_UNAVAILABLE };
        for CacheEvent { user, instance, invocation, tool, hits, misses, upload, logged, pool, saved_ms } in
            events
        {
            let Ok(instance) = instance.parse() else { continue };
            let context = RequestContext { user: user.into(), instance, invocation: invocation.into(), tool };
            match (upload, logged) {
                (Some(record), _) => execution.count_upload(&context, record),
                (_, Some(what)) => {
                    self.log_change(&Grant { user: context.user, ..Grant::default() }, what).await;
                }
                _ => execution.count_lookups(&context, &pool, Hits { count: hits, saved_ms }, misses),
            }
        }
        let mut pools = pools.iter().flat_map(|pool| pool.parse());
        let has_work = instance
            .parse()
            .is_ok_and(|instance| pools.any(|pool| execution.is_working_for(&pool, &instance)));
        yes_or_no(has_work)
    }
}

fn yes_or_no(answer: bool) -> StatusCode {
    if answer { StatusCode::OK } else { StatusCode::NO_CONTENT }
}

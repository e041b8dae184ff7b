//! Keeps the operations that clients wait on: those in progress, and for a while those that have ended.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    ops::Bound,
    sync::{Arc, Weak},
    time::Duration,
};

use headroom_proto::{
    Digest, Instance,
    reapi::{ActionResult, ExecuteResponse},
};
use headroom_scheduler::{JobId, Time};
use prost::Message;
use tokio::sync::watch;
use uuid::Uuid;

use super::action::Action;
use crate::invocations::RequestContext;

/// A client that lost its stream can collect the response for this long, unless newer responses crowd it out.
const RETENTION: Duration = Duration::from_mins(5);
const MAX_RETAINED_BYTES: usize = 16 << 20;
/// An ended operation takes roughly this much memory beside its encoded response.
const RETAINED_OVERHEAD_BYTES: usize = 1536;
/// A response tells of at most this many of the action's retries.
const MAX_NOTES: usize = 8;

/// How far an operation has got.
#[derive(Debug, Clone)]
pub enum Progress {
    Queued,
    Running,
    Done(Arc<ExecuteResponse>),
}

/// A client's view of an operation. The action counts as watched for as long as any view of it lives.
#[derive(Clone)]
pub struct Operation {
    pub name: Arc<str>,
    pub instance: Instance,
    pub action: Digest,
    pub progress: watch::Receiver<Progress>,
    /// This sender counts as waiting for the action for as long as the view lives.
    _waiter: Option<Arc<RequestContext>>,
}

impl Operation {
    /// Returns an operation that is done already, because the cache had `result`.
    pub fn cached(instance: Instance, action: Digest, result: ActionResult) -> Self {
        let response = ExecuteResponse { result: Some(result), cached_result: true, ..Default::default() };
        let (_, progress) = watch::channel(Progress::Done(Arc::new(response)));
        Self { name: name(&instance, Uuid::new_v4()), instance, action, progress, _waiter: None }
    }

    /// Waits until the operation has its response, or the scheduler stops.
    pub async fn wait_until_done(&mut self) {
        _ = self.progress.wait_for(|progress| matches!(progress, Progress::Done(_))).await;
    }
}

/// A request for some of an instance's operations, in the order of their names.
pub struct OperationQuery {
    pub instance: Instance,
    /// If this is set, only the operations that are done are listed, or only the others.
    pub is_done: Option<bool>,
    /// The list starts after the operation of this name.
    pub after: String,
    pub limit: usize,
}

/// An operation that is in progress.
struct Live {
    name: Arc<str>,
    action: Arc<Action>,
    progress: watch::Sender<Progress>,
    watched: bool,
    /// A client has asked for the operation since the watchers were last counted. One that polls is still waiting.
    was_polled: bool,
    notes: VecDeque<String>,
    waiters: Vec<Weak<RequestContext>>,
    /// These users have asked for the action with Execute, and each has their latest request here. Others only watch
    /// the action, and have no say in its cancellation.
    owners: HashMap<Arc<str>, RequestContext>,
    /// Each of these owners last asked for the operation by its name at this time.
    polls: HashMap<Arc<str>, (Time, RequestContext)>,
    /// The journal knows only the first owner, so after a restart anyone who waits may be another.
    is_recovered: bool,
    /// These jobs are the same action in other instances of the sharing group, and wait for this one.
    followers: HashSet<JobId>,
}

impl Live {
    fn view(&mut self, waiter: Option<RequestContext>) -> Operation {
        let waiter = waiter.map(Arc::new);
        self.waiters.retain(|earlier| earlier.strong_count() > 0);
        self.waiters.extend(waiter.iter().map(Arc::downgrade));
        Operation {
            name: self.name.clone(),
            instance: self.action.signature.instance.clone(),
            action: self.action.digest,
            progress: self.progress.subscribe(),
            _waiter: waiter,
        }
    }
}

/// All operations, by job, by name and by action.
#[derive(Default)]
pub struct Operations {
    last_job: u64,
    live: HashMap<JobId, Live>,
    by_name: BTreeMap<Arc<str>, JobId>,
    /// An identical request may join these jobs. Under the instance of a sharing group is the job that others may follow.
    by_action: HashMap<(Instance, Digest), JobId>,
    ended: BTreeMap<Arc<str>, Operation>,
    /// This lists each ended operation's expiry, name and size in bytes, the oldest first.
    ended_order: VecDeque<(Time, Arc<str>, usize)>,
    ended_bytes: usize,
}

impl Operations {
    pub(super) fn add(&mut self, action: Arc<Action>, progress: Progress) -> (JobId, Operation) {
        self.last_job += 1;
        let (job, instance) = (JobId(self.last_job), action.signature.instance.clone());
        let name = name(&instance, action.id);
        if !action.do_not_cache {
            self.by_action.insert((instance, action.digest), job);
        }
        self.by_name.insert(name.clone(), job);
        // Only an action from the journal starts out running, and no one waits for that yet.
        let watched = matches!(progress, Progress::Queued);
        let (progress, waiter) = (watch::Sender::new(progress), watched.then(|| action.context.clone()));
        let (notes, waiters, polls, followers) = Default::default();
        let owners = HashMap::from([(action.context.user.clone(), action.context.clone())]);
        let mut live = Live {
            name,
            action,
            progress,
            watched,
            was_polled: false,
            notes,
            waiters,
            owners,
            polls,
            is_recovered: !watched,
            followers,
        };
        let view = live.view(waiter);
        self.live.insert(job, live);
        (job, view)
    }

    /// Lets other instances of its sharing group follow `job`, unless they can follow another job already.
    pub fn offer_to_group(&mut self, job: JobId) {
        if let Some(key) = self.group_key(job) {
            self.by_action.entry(key).or_insert(job);
        }
    }

    /// Makes `job` follow the same action of another instance in its group. Returns that other job, if there is one.
    pub fn follow(&mut self, job: JobId) -> Option<JobId> {
        let followed = *self.by_action.get(&self.group_key(job)?)?;
        let action = self.action(job)?.clone();
        let live = self
            .live
            .get_mut(&followed)
            .filter(|live| live.action.image_digest() == action.image_digest())?;
        live.followers.insert(job);
        let progress = live.progress.borrow().clone();
        self.set_progress(job, &progress);
        Some(followed)
    }

    /// Removes `job` from the followers of `followed`.
    pub fn unfollow(&mut self, job: JobId, followed: JobId) {
        self.live.get_mut(&followed).map(|live| live.followers.remove(&job));
    }

    /// Returns the jobs that follow `job`, the oldest first.
    pub fn followers(&self, job: JobId) -> Vec<JobId> {
        let mut followers: Vec<_> =
            self.live.get(&job).into_iter().flat_map(|live| live.followers.iter().copied()).collect();
        followers.sort_unstable();
        followers
    }

    fn group_key(&self, job: JobId) -> Option<(Instance, Digest)> {
        let action = self.action(job)?;
        Some((action.sharing_group.clone()?, action.digest))
    }

    /// Lists each job with its action's id and its waiters, which include the owners who have polled after `since`.
    /// If no owner waits just now, the first request counts.
    pub fn waiters(&self, since: Time) -> impl Iterator<Item = (JobId, Uuid, Vec<Arc<RequestContext>>)> {
        self.live.iter().map(move |(job, live)| {
            let mut waiters: Vec<_> = live.waiters.iter().filter_map(Weak::upgrade).collect();
            for (user, (polled_at, request)) in &live.polls {
                if *polled_at > since && waiters.iter().all(|waiter| waiter.user != *user) {
                    waiters.push(Arc::new(request.clone()));
                }
            }
            let has_owner = waiters.iter().any(|waiter| live.owners.contains_key(&waiter.user));
            waiters.extend((!has_owner).then(|| Arc::new(live.action.context.clone())));
            (*job, live.action.id, waiters)
        })
    }

    /// Stops counting the earlier polls of `user` as a wait for `job`.
    pub fn forget_polls(&mut self, job: JobId, user: &str) {
        self.live.get_mut(&job).map(|live| live.polls.remove(user));
    }

    pub fn in_progress(&self) -> usize {
        self.live.len()
    }

    pub fn find(&mut self, name: &str, waiter: RequestContext, now: Time) -> Option<Operation> {
        let Some(live) = self.by_name.get(name).and_then(|job| self.live.get_mut(job)) else {
            return self.ended.get(name).cloned();
        };
        live.was_polled = true;
        // A poll often names no build, so it counts for the build that executed the action.
        let Some(request) = live.owners.get(&waiter.user).or(live.is_recovered.then_some(&waiter)) else {
            return Some(live.view(None));
        };
        live.polls.insert(waiter.user.clone(), (now, request.clone()));
        Some(live.view(Some(waiter)))
    }

    /// Returns the operations that `query` selects.
    pub fn list(&mut self, query: &OperationQuery) -> Vec<Operation> {
        let prefix = format!("{}operations/", query.instance.prefix());
        let range = (Bound::Excluded(prefix.as_str().max(&query.after)), Bound::Unbounded);
        let limit = |is_done: bool| if query.is_done == Some(!is_done) { 0 } else { query.limit };
        let jobs = self.by_name.range::<str, _>(range).take_while(|(name, _)| name.starts_with(&prefix));
        let live = jobs.take(limit(false)).filter_map(|(_, job)| Some(self.live.get_mut(job)?.view(None)));
        let ended = self.ended.range::<str, _>(range).take_while(|(name, _)| name.starts_with(&prefix));
        let mut all: Vec<_> = live.chain(ended.take(limit(true)).map(|(_, ended)| ended.clone())).collect();
        all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        all.truncate(query.limit);
        all
    }

    /// Returns the job that runs `action` in the image of the digest `image`, with a view of it for `waiter`.
    pub fn identical(
        &mut self,
        waiter: &RequestContext,
        action: Digest,
        image: &str,
    ) -> Option<(JobId, Operation)> {
        let job = *self.by_action.get(&(waiter.instance.clone(), action))?;
        let live = self.live.get_mut(&job).filter(|live| live.action.image_digest() == image)?;
        live.owners.insert(waiter.user.clone(), waiter.clone());
        Some((job, live.view(Some(waiter.clone()))))
    }

    pub(super) fn action(&self, job: JobId) -> Option<&Arc<Action>> {
        self.live.get(&job).map(|live| &live.action)
    }

    pub fn id(&self, job: JobId) -> Option<Uuid> {
        self.live.get(&job).map(|live| live.action.id)
    }

    pub fn job(&self, name: &str) -> Option<JobId> {
        self.by_name.get(name).copied()
    }

    /// Tells the clients of `job`, and those of its followers, how far it has got.
    pub fn set_progress(&self, job: JobId, progress: &Progress) {
        let Some(live) = self.live.get(&job) else { return };
        for live in live.followers.iter().filter_map(|follower| self.live.get(follower)).chain([live]) {
            live.progress.send_replace(progress.clone());
        }
    }

    /// Marks an operation as queued again. `note` becomes a line of the response's message.
    pub fn requeued(&mut self, job: JobId, note: String) {
        self.set_progress(job, &Progress::Queued);
        if let Some(live) = self.live.get_mut(&job) {
            live.notes.push_back(note);
            if live.notes.len() > MAX_NOTES {
                live.notes.pop_front();
            }
        }
    }

    /// Removes an operation without a trace, so that a client that comes back for it executes the action again.
    pub fn forget(&mut self, job: JobId) {
        self.remove(job);
    }

    fn remove(&mut self, job: JobId) -> Option<Live> {
        let offered = self.group_key(job);
        let live = self.live.remove(&job)?;
        self.by_name.remove(&live.name);
        for key in offered.into_iter().chain([(live.action.signature.instance.clone(), live.action.digest)]) {
            if self.by_action.get(&key) == Some(&job) {
                self.by_action.remove(&key);
            }
        }
        Some(live)
    }

    pub fn end(&mut self, job: JobId, mut response: ExecuteResponse, now: Time) {
        let Some(mut live) = self.remove(job) else { return };
        let view = live.view(None);
        // Bazel prints the message as it is, so each line needs its newline.
        let explanation = Some(&response.message).filter(|text| !text.is_empty());
        response.message =
            live.notes.iter().chain(explanation).flat_map(|note| ["headroom: ", note, "\n"]).collect();
        let bytes = 2 * response.encoded_len() + RETAINED_OVERHEAD_BYTES;
        live.progress.send_replace(Progress::Done(Arc::new(response)));
        self.ended.insert(live.name.clone(), view);
        self.ended_order.push_back((now + RETENTION, live.name, bytes));
        self.ended_bytes += bytes;
        self.expire(now);
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, name, bytes)) = self
            .ended_order
            .pop_front_if(|(until, ..)| *until <= now || self.ended_bytes > MAX_RETAINED_BYTES)
        {
            self.ended.remove(&name);
            self.ended_bytes -= bytes;
        }
    }

    /// Returns the jobs that have gained their first waiter or lost their last one since the last call.
    pub fn take_watcher_changes(&mut self) -> Vec<(JobId, bool)> {
        let changed = self.live.iter_mut().filter_map(|(job, live)| {
            let was_polled = std::mem::take(&mut live.was_polled);
            let watched = was_polled || live.progress.receiver_count() > 0 || !live.followers.is_empty();
            (std::mem::replace(&mut live.watched, watched) != watched).then_some((*job, watched))
        });
        changed.collect()
    }
}

/// Returns the name by which clients know an operation.
pub fn name(instance: &Instance, id: Uuid) -> Arc<str> {
    format!("{}operations/{id}", instance.prefix()).into()
}

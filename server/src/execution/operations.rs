//! Keeps the operations that clients wait on: those in progress, and for a while those that have ended.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{Digest, Instance, reapi::ExecuteResponse};
use headroom_scheduler::{JobId, Time};
use prost::Message;
use tokio::sync::watch;
use uuid::Uuid;

use super::action::Action;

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
}

impl Operation {
    /// Returns an operation that is done already, as for a cache hit.
    pub fn answered(instance: Instance, action: Digest, response: ExecuteResponse) -> Self {
        let (_, progress) = watch::channel(Progress::Done(Arc::new(response)));
        Self { name: name(&instance, Uuid::new_v4()), instance, action, progress }
    }
}

/// An operation that is in progress.
struct Live {
    name: Arc<str>,
    action: Arc<Action>,
    progress: watch::Sender<Progress>,
    watched: bool,
    notes: VecDeque<String>,
}

impl Live {
    fn view(&self) -> Operation {
        Operation {
            name: self.name.clone(),
            instance: self.action.signature.instance.clone(),
            action: self.action.digest,
            progress: self.progress.subscribe(),
        }
    }
}

/// All operations, by job, by name and by action.
#[derive(Default)]
pub struct Operations {
    last_job: u64,
    live: HashMap<JobId, Live>,
    by_name: HashMap<Arc<str>, JobId>,
    /// An identical request may join these jobs.
    by_action: HashMap<(Instance, Digest), JobId>,
    ended: HashMap<Arc<str>, Operation>,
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
        let live =
            Live { name, action, progress: watch::Sender::new(progress), watched, notes: VecDeque::new() };
        let view = live.view();
        self.live.insert(job, live);
        (job, view)
    }

    pub fn in_progress(&self) -> usize {
        self.live.len()
    }

    pub fn find(&self, name: &str) -> Option<Operation> {
        let live = self.by_name.get(name).and_then(|job| self.live.get(job));
        live.map(Live::view).or_else(|| self.ended.get(name).cloned())
    }

    pub fn identical(&self, instance: &Instance, action: Digest) -> Option<(JobId, Operation)> {
        let job = *self.by_action.get(&(instance.clone(), action))?;
        Some((job, self.live.get(&job)?.view()))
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

    pub fn started(&self, job: JobId) {
        if let Some(live) = self.live.get(&job) {
            live.progress.send_replace(Progress::Running);
        }
    }

    /// Marks an operation as queued again. `note` becomes a line of the response's message.
    pub fn requeued(&mut self, job: JobId, note: String) {
        if let Some(live) = self.live.get_mut(&job) {
            live.progress.send_replace(Progress::Queued);
            live.notes.push_back(note);
            if live.notes.len() > MAX_NOTES {
                live.notes.pop_front();
            }
        }
    }

    pub fn end(&mut self, job: JobId, mut response: ExecuteResponse, now: Time) {
        let Some(live) = self.live.remove(&job) else { return };
        let view = live.view();
        self.by_name.remove(&live.name);
        self.by_action.remove(&(view.instance.clone(), view.action));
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
            let watched = live.progress.receiver_count() > 0;
            (std::mem::replace(&mut live.watched, watched) != watched).then_some((*job, watched))
        });
        changed.collect()
    }
}

/// Returns the name by which clients know an operation.
pub fn name(instance: &Instance, id: Uuid) -> Arc<str> {
    format!("{}operations/{id}", instance.prefix()).into()
}

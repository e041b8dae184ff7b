//! The operations that clients wait on: those in progress, and for a while those that have ended.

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

use super::Action;

/// A client that lost its stream can collect the answer for this long, unless newer ones crowd it out.
const KEPT_FOR: Duration = Duration::from_mins(5);
const KEPT_BYTES: usize = 16 << 20;
/// What an ended operation takes beside its encoded answer, roughly.
const KEPT_OVERHEAD: usize = 1536;
/// How many of an action's setbacks its answer tells of.
const NOTES: usize = 8;

#[derive(Debug, Clone)]
pub enum Progress {
    Queued,
    Running,
    Done(Arc<ExecuteResponse>),
}

/// A client's view of an operation. While one of these lives, the action is wanted.
#[derive(Clone)]
pub struct Operation {
    pub name: Arc<str>,
    pub instance: Instance,
    pub action: Digest,
    pub progress: watch::Receiver<Progress>,
}

impl Operation {
    /// An operation that needed no run.
    pub fn answered(instance: Instance, action: Digest, response: ExecuteResponse) -> Self {
        let (_, progress) = watch::channel(Progress::Done(Arc::new(response)));
        Self { name: name(&instance, Uuid::new_v4()), instance, action, progress }
    }
}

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

#[derive(Default)]
pub struct Operations {
    last_job: u64,
    live: HashMap<JobId, Live>,
    by_name: HashMap<Arc<str>, JobId>,
    /// Those that an identical request may join.
    by_action: HashMap<(Instance, Digest), JobId>,
    ended: HashMap<Arc<str>, Operation>,
    /// Each one's expiry, name and weight, the oldest first.
    ended_order: VecDeque<(Time, Arc<str>, usize)>,
    ended_bytes: usize,
}

impl Operations {
    pub(super) fn open(&mut self, action: Arc<Action>, progress: Progress) -> (JobId, Operation) {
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

    /// `note` is a line for the answer's message.
    pub fn requeued(&mut self, job: JobId, note: String) {
        if let Some(live) = self.live.get_mut(&job) {
            live.progress.send_replace(Progress::Queued);
            live.notes.push_back(note);
            if live.notes.len() > NOTES {
                live.notes.pop_front();
            }
        }
    }

    pub fn end(&mut self, job: JobId, mut response: ExecuteResponse, now: Time) {
        let Some(live) = self.live.remove(&job) else { return };
        let view = live.view();
        self.by_name.remove(&live.name);
        self.by_action.remove(&(view.instance.clone(), view.action));
        // Bazel prints the message as it is, so each line needs its end.
        let explanation = Some(&response.message).filter(|text| !text.is_empty());
        response.message =
            live.notes.iter().chain(explanation).flat_map(|note| ["headroom: ", note, "\n"]).collect();
        let weight = 2 * response.encoded_len() + KEPT_OVERHEAD;
        live.progress.send_replace(Progress::Done(Arc::new(response)));
        self.ended.insert(live.name.clone(), view);
        self.ended_order.push_back((now + KEPT_FOR, live.name, weight));
        self.ended_bytes += weight;
        self.expire(now);
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, name, weight)) =
            self.ended_order.pop_front_if(|(until, ..)| *until <= now || self.ended_bytes > KEPT_BYTES)
        {
            self.ended.remove(&name);
            self.ended_bytes -= weight;
        }
    }

    /// The jobs that have gained their first waiter or lost their last one since the last call.
    pub fn changes_in_interest(&mut self) -> Vec<(JobId, bool)> {
        let changed = self.live.iter_mut().filter_map(|(job, live)| {
            let watched = live.progress.receiver_count() > 0;
            (std::mem::replace(&mut live.watched, watched) != watched).then_some((*job, watched))
        });
        changed.collect()
    }
}

pub fn name(instance: &Instance, id: Uuid) -> Arc<str> {
    format!("{}operations/{id}", instance.prefix()).into()
}

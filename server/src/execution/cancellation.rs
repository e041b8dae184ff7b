//! Works out which actions a user means to cancel, and may.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use headroom_proto::{Instance, invalid, quoted, v1};
use uuid::Uuid;

use super::{
    ExecutionError, ExecutionService,
    command::{Cancellation, DriverCommand},
};
use crate::{
    auth::{Grant, Permission, user_name},
    invocations::{Match, RequestContext, Row},
};

/// Returns whether `caller` may cancel what `user` has asked for in `instance`.
fn may_cancel(caller: &Grant, user: &str, instance: &str) -> bool {
    caller.may(Permission::Manage, instance)
        || (*caller.user == *user && caller.may(Permission::Execute, instance))
}

impl ExecutionService {
    /// Cancels the build or the actions that `what` names. An id is looked for in all of the caller's instances, and a
    /// file or a target only in `instance`.
    pub async fn cancel(
        &self,
        caller: Arc<Grant>,
        instance: Instance,
        what: &str,
    ) -> Result<v1::CancelResponse, ExecutionError> {
        let query = self.invocations().query(what)?;
        let ambiguous = || invalid!("{} is the start of several ids. Give more of it", quoted(what)).into();
        let is_named = |build: &v1::BuildRecord| {
            query.names_build(build) && caller.may(Permission::Read, &build.instance)
        };
        match &self.invocations().builds(is_named, 2)[..] {
            [] => {}
            [build] => return self.cancel_build(&caller, build).await,
            _ => return Err(ambiguous()),
        }
        let (is_id, reader) = (query.is_id(), caller.clone());
        let find = move |found: &mut Vec<Uuid>, row: &Row| {
            let is_in_reach = if is_id {
                reader.may(Permission::Read, &row.instance)
            } else {
                *row.instance == *instance.as_str()
            };
            found.extend(
                (row.state.is_in_progress() && is_in_reach && query.matches(row) == Match::Exact)
                    .then_some(row.id),
            );
        };
        let ids = self.invocations().fold(Vec::new(), find).await?;
        if ids.is_empty() {
            return Err(ExecutionError::NotFound(format!(
                "no build, and no action that is queued or running, matches {} in full. Check --instance. \
                 `headroom status` shows what is running",
                quoted(what)
            )));
        } else if is_id && ids.len() > 1 {
            return Err(ambiguous());
        }
        let (message, ids) = (message(&caller, "action"), ids.into_iter().collect::<HashSet<_>>());
        let selects = move |id, waiter: &RequestContext| {
            ids.contains(&id) && may_cancel(&caller, &waiter.user, waiter.instance.as_str())
        };
        let request =
            Cancellation { selects: Box::new(selects), ends_builds: None, message, is_by_operation: false };
        match self.send_cancellation(request).await? {
            v1::CancelResponse { cancelled: 0, spared: 0 } => Err(not_yours(what)),
            counts => Ok(counts),
        }
    }

    /// Cancels the operation called `name`, unless it has ended or another user waits for it too. Returns whether
    /// it was cancelled.
    pub async fn cancel_operation(&self, caller: Arc<Grant>, name: Arc<str>) -> Result<bool, ExecutionError> {
        let wanted = name.rsplit('/').next().and_then(|id| id.parse::<Uuid>().ok());
        let message = format!("the operation was cancelled by {}", quoted(&caller.user));
        let is_in_progress = Arc::new(AtomicBool::new(false));
        let was_seen = is_in_progress.clone();
        let selects = move |id, waiter: &RequestContext| {
            was_seen.fetch_or(Some(id) == wanted, Relaxed);
            Some(id) == wanted && may_cancel(&caller, &waiter.user, waiter.instance.as_str())
        };
        let request =
            Cancellation { selects: Box::new(selects), ends_builds: None, message, is_by_operation: true };
        match self.send_cancellation(request).await? {
            v1::CancelResponse { cancelled: 0, spared: 0 } if is_in_progress.load(Relaxed) => {
                Err(not_yours(&name))
            }
            counts => Ok(counts.cancelled > 0),
        }
    }

    /// Cancels all that `user` has in progress, in the instances in which `caller` may do that.
    pub async fn cancel_user(
        &self,
        caller: Arc<Grant>,
        user: &str,
    ) -> Result<v1::CancelResponse, ExecutionError> {
        let (user, message) = (user_name(user)?, message(&caller, "build"));
        let selects = move |_, waiter: &RequestContext| {
            waiter.user == user && may_cancel(&caller, &user, waiter.instance.as_str())
        };
        self.send_cancellation(Cancellation {
            selects: Box::new(selects),
            ends_builds: Some(Vec::new()),
            message,
            is_by_operation: false,
        })
        .await
    }

    async fn cancel_build(
        &self,
        caller: &Grant,
        build: &v1::BuildRecord,
    ) -> Result<v1::CancelResponse, ExecutionError> {
        if !may_cancel(caller, &build.user, &build.instance) {
            return Err(not_yours(&build.invocation));
        }
        let (user, invocation) = (build.user.as_str().into(), build.invocation.as_str().into());
        let build =
            RequestContext { user, instance: build.instance.parse()?, invocation, tool: String::new() };
        let ends_builds = Some(vec![build.clone()]);
        let selects = move |_, waiter: &RequestContext| {
            (&waiter.user, &waiter.instance, &waiter.invocation)
                == (&build.user, &build.instance, &build.invocation)
        };
        self.send_cancellation(Cancellation {
            selects: Box::new(selects),
            ends_builds,
            message: message(caller, "build"),
            is_by_operation: false,
        })
        .await
    }

    async fn send_cancellation(&self, request: Cancellation) -> Result<v1::CancelResponse, ExecutionError> {
        self.driver.call(|reply| DriverCommand::Cancel { request, reply }).await
    }
}

fn message(caller: &Grant, noun: &str) -> String {
    format!("the {noun} was cancelled by {}, with `headroom cancel`", quoted(&caller.user))
}

fn not_yours(what: &str) -> ExecutionError {
    ExecutionError::Denied(format!(
        "{} is another user's, so only an admin of its instance may cancel it",
        quoted(what)
    ))
}

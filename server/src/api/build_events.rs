//! The Build Event Service, to which Bazel reports how each build goes.
//!
//! No event is acknowledged until the stream's last one has come and the report is stored. So after a break Bazel sends
//! them all again, and a server that has restarted needs nothing from the earlier stream.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{
    bes::{self, publish_build_event_server::PublishBuildEvent},
    invalid,
    reapi::RequestMetadata,
};
use headroom_support::blocking;
use tokio::time::MissedTickBehavior;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, ReplyStream, caller_and_message};
use crate::{
    auth::{Grant, Permission},
    build_events::Collector,
    execution::{ExecutionError, ExecutionService},
    invocations::RequestContext,
};

/// A build's page is brought up to date with its events this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

#[tonic::async_trait]
impl PublishBuildEvent for Api {
    async fn publish_lifecycle_event(
        &self,
        request: Request<bes::PublishLifecycleEventRequest>,
    ) -> Reply<bes::Empty> {
        let (caller, request) = caller_and_message(request)?;
        caller.check(Permission::Upload, &request.project_id.parse()?)?;
        Ok(Response::new(bes::Empty {}))
    }

    type PublishBuildToolEventStreamStream = ReplyStream<bes::PublishBuildToolEventStreamResponse>;

    async fn publish_build_tool_event_stream(
        &self,
        request: Request<Streaming<bes::PublishBuildToolEventStreamRequest>>,
    ) -> Reply<Self::PublishBuildToolEventStreamStream> {
        let (caller, mut requests) = caller_and_message(request)?;
        let first = self.uploads.with_idle_timeout(requests.message()).await??;
        let first = first.ok_or_else(|| invalid!("the stream has no events"))?;
        let instance = first.project_id.parse()?;
        caller.check(Permission::Upload, &instance)?;
        let first = first.ordered_build_event.unwrap_or_default();
        let (stream_id, first_number) = (first.stream_id.clone(), first.sequence_number);
        let tool_invocation_id = stream_id.clone().unwrap_or_default().invocation_id;
        let context = RequestContext::new(
            caller.user.clone(),
            instance,
            &RequestMetadata { tool_invocation_id, ..Default::default() },
        );

        let rest = requests.map_ok(|request| request.ordered_build_event.unwrap_or_default());
        let received = receive(
            self.cluster.execution()?,
            caller,
            context,
            first_number,
            stream::iter([Ok(first)]).chain(rest).boxed(),
        );
        let acknowledge = move |count: i64| {
            let stream_id = stream_id.clone();
            stream::iter(first_number..first_number.saturating_add(count)).map(move |sequence_number| {
                Ok(bes::PublishBuildToolEventStreamResponse { stream_id: stream_id.clone(), sequence_number })
            })
        };
        Ok(Response::new(stream::once(received).map_ok(acknowledge).try_flatten().boxed()))
    }
}

/// Makes the build's report from `events`, and stores it. Returns the number of events.
async fn receive(
    execution: ExecutionService,
    caller: Arc<Grant>,
    context: RequestContext,
    first_number: i64,
    mut events: ReplyStream<bes::OrderedBuildEvent>,
) -> Result<i64, Status> {
    // A stream that starts later repeats the end of one whose report is stored already.
    let writer =
        (first_number == 1).then(|| execution.invocations().open_report(context)).flatten().map(Arc::new);
    let (mut collector, mut count, mut has_news) = (Collector::default(), 0, false);
    let mut ticks = tokio::time::interval(REPORT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let end = tokio::select! {
            event = events.try_next() => match event {
                Ok(Some(event)) => {
                    let event = event.event.unwrap_or_default();
                    collector.add(&event.bazel_event.unwrap_or_default().value);
                    (count, has_news) = (count + 1, true);
                    if event.component_stream_finished.is_none() {
                        continue;
                    }
                    collector.finish();
                    Some(Ok(count))
                }
                ended => Some(ended.map(|_| count)),
            },
            _ = ticks.tick(), if has_news => None,
            () = execution.shutdown().cancelled() => return Err(ExecutionError::Stopping.into()),
        };
        caller.check_current()?;
        if let Some(writer) = writer.clone().filter(|_| has_news) {
            let write = move || {
                writer.write(collector.report(), &collector.tool);
                collector
            };
            collector = blocking(write).await?;
        }
        has_news = false;
        if let Some(outcome) = end {
            drop(writer);
            execution.invocations().save().await;
            return outcome;
        }
    }
}

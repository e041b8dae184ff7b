//! The Operations service, with which a client gets, lists and cancels the operations that Execute has started.

use std::time::Duration;

use headroom_proto::{
    google::{
        longrunning::{self, operations_server::Operations},
        protobuf::Empty,
    },
    invalid,
    limits::MAX_BATCH_BYTES,
    quoted,
};
use prost::Message;
use tonic::{Request, Response, Status};

use super::{
    Api, Reply, caller_and_message,
    execution::{current_state, redacted},
    metadata_of,
};
use crate::{auth::Permission, execution::OperationQuery};

const MAX_PAGE_SIZE: usize = 1000;
/// `WaitOperation` answers within this time, whether or not the operation has ended.
const MAX_WAIT: Duration = Duration::from_mins(1);

#[tonic::async_trait]
impl Operations for Api {
    async fn list_operations(
        &self,
        request: Request<longrunning::ListOperationsRequest>,
    ) -> Reply<longrunning::ListOperationsResponse> {
        let (caller, request) = caller_and_message(request)?;
        // Some clients name the instance, and others the collection in it.
        let name =
            if request.name == "operations" { "" } else { request.name.trim_end_matches("/operations") };
        let instance = self.instance(&caller, Permission::Execute, name).await?;
        let page_size = usize::try_from(request.page_size).ok().filter(|size| *size > 0);
        let page_size = page_size.unwrap_or(MAX_PAGE_SIZE).min(MAX_PAGE_SIZE);
        let query = OperationQuery {
            instance,
            is_done: parse_filter(&request.filter)?,
            after: request.page_token,
            limit: page_size + 1,
        };
        let (mut page, mut bytes) = (longrunning::ListOperationsResponse::default(), 0);
        for operation in self.cluster.execution()?.operations(query).await? {
            let message = current_state(&redacted(&caller, operation));
            bytes += message.encoded_len();
            let is_full = page.operations.len() == page_size || bytes > MAX_BATCH_BYTES;
            if let Some(last) = page.operations.last().filter(|_| is_full) {
                page.next_page_token = last.name.clone();
                break;
            }
            page.operations.push(message);
        }
        Ok(Response::new(page))
    }

    async fn get_operation(
        &self,
        request: Request<longrunning::GetOperationRequest>,
    ) -> Reply<longrunning::Operation> {
        let metadata = metadata_of(&request);
        let (caller, request) = caller_and_message(request)?;
        let operation = self.find_operation(&caller, request.name, &metadata).await?;
        Ok(Response::new(current_state(&operation)))
    }

    async fn wait_operation(
        &self,
        request: Request<longrunning::WaitOperationRequest>,
    ) -> Reply<longrunning::Operation> {
        let metadata = metadata_of(&request);
        let (caller, request) = caller_and_message(request)?;
        let mut operation = self.find_operation(&caller, request.name, &metadata).await?;
        let timeout = request.timeout.map_or(MAX_WAIT, |timeout| {
            Duration::from_secs(timeout.seconds.try_into().unwrap_or(0))
                + Duration::from_nanos(timeout.nanos.try_into().unwrap_or(0))
        });
        _ = tokio::time::timeout(timeout.min(MAX_WAIT), operation.wait_until_done()).await;
        caller.check_current()?;
        Ok(Response::new(current_state(&operation)))
    }

    async fn cancel_operation(&self, request: Request<longrunning::CancelOperationRequest>) -> Reply<Empty> {
        let metadata = metadata_of(&request);
        let (caller, request) = caller_and_message(request)?;
        // The view is dropped at once, or the caller would count as a client that still wants the result.
        let name = self.find_operation(&caller, request.name, &metadata).await?.name;
        if self.cluster.execution()?.cancel_operation(caller.clone(), name.clone()).await? {
            self.cluster.log_change(&caller, format!("cancelled the operation {name}")).await;
        }
        Ok(Response::new(Empty {}))
    }

    async fn delete_operation(&self, _: Request<longrunning::DeleteOperationRequest>) -> Reply<Empty> {
        Err(Status::unimplemented("an operation is deleted by itself, five minutes after it ends"))
    }
}

/// Parses the filter of a list. Returns whether it asks for the operations that are done, if it asks at all.
fn parse_filter(filter: &str) -> Result<Option<bool>, Status> {
    match filter.to_ascii_lowercase().split_whitespace().collect::<String>().as_str() {
        "" => Ok(None),
        "done=true" => Ok(Some(true)),
        "done=false" => Ok(Some(false)),
        _ => {
            Err(invalid!("the filter {} is not known. Give done=true, done=false or none", quoted(filter))
                .into())
        }
    }
}

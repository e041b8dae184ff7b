//! Tests the Operations service.

use headroom_client::connect::Connection;
use headroom_proto::google::{
    longrunning::{self, Operation, operation, operations_client::OperationsClient},
    protobuf,
};
use tonic::Status;

use crate::harness::*;

fn operations(client: &Client) -> OperationsClient<Connection> {
    OperationsClient::new(client.connection.clone())
}

/// Returns a client of `user`, who may execute actions in the instance `lab`.
async fn lab_member(farm: &Farm, user: &str) -> Client {
    farm.client_with(&farm.token(&format!("{user} --role execute --instance lab"))).await.of("lab")
}

async fn get(client: &Client, name: &str) -> Result<Operation, Status> {
    Ok(operations(client)
        .get_operation(longrunning::GetOperationRequest { name: name.into() })
        .await?
        .into_inner())
}

async fn cancel(client: &Client, name: &str) -> Result<(), Status> {
    operations(client)
        .cancel_operation(longrunning::CancelOperationRequest { name: name.into() })
        .await
        .map(drop)
}

/// Lists the names of an instance's operations, two at a time.
async fn list(client: &Client, name: &str, filter: &str) -> Result<Vec<String>, Status> {
    let mut request = longrunning::ListOperationsRequest {
        name: name.into(),
        filter: filter.into(),
        page_size: 2,
        ..Default::default()
    };
    let mut names = Vec::new();
    loop {
        let page = operations(client).list_operations(request.clone()).await?.into_inner();
        assert!(page.operations.len() <= 2);
        names.extend(page.operations.into_iter().map(|operation| operation.name));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(names);
        }
    }
}

fn response(operation: Operation) -> reapi::ExecuteResponse {
    let Some(operation::Result::Response(response)) = operation.result else { panic!("{operation:?}") };
    Message::decode(&*response.value).unwrap()
}

#[tokio::test]
async fn operations_are_listed_by_instance_and_cancelled_only_by_their_own_user() {
    let farm = Farm::with_auth("server", "[pools.default]");
    let (ada, bob) = (lab_member(&farm, "ada").await, lab_member(&farm, "bob").await);
    let _elsewhere = farm.client().await.of("lab/other").start(&Job::sh("true")).await;
    let mut runs = Vec::new();
    for number in 0..4 {
        runs.push(ada.start(&Job::sh(&format!("echo {number}"))).await);
    }
    runs.push(ada.start_as_bazel("7.7.1", &Job::sh("true")).await);
    let names: Vec<_> = runs.iter().map(|run| run.latest.name.clone()).collect();
    assert_eq!(list(&bob, "lab", "").await.unwrap(), names);
    assert_refused(list(&bob, "lab", "stage=QUEUED").await, Code::InvalidArgument, "done=true");
    assert_refused(get(&ada, "lab/operations/1").await, Code::NotFound, "no operation");

    assert_refused(cancel(&bob, &names[1]).await, Code::PermissionDenied, "another user's");
    assert!(!get(&ada, &names[1]).await.unwrap().done);
    // Bazel would run the action again if the code were CANCELLED.
    for (index, code) in [(4, Code::FailedPrecondition), (1, Code::Cancelled)] {
        cancel(&ada, &names[index]).await.unwrap();
        assert_eq!(
            failure(&runs.remove(index).finish().await),
            (code, "the operation was cancelled by \"ada\"")
        );
        assert_eq!(failure(&response(get(&ada, &names[index]).await.unwrap())).0, code);
        cancel(&ada, &names[index]).await.unwrap();
    }
    assert_eq!(list(&ada, "lab/operations", "Done = true").await.unwrap(), [&*names[1], &*names[4]]);
    assert_eq!(list(&ada, "lab", "done=false").await.unwrap(), [&*names[0], &*names[2], &*names[3]]);
    assert_eq!(list(&ada, "lab", "").await.unwrap(), names);
}

#[tokio::test]
async fn a_user_who_only_watches_an_operation_can_neither_cancel_nor_keep_it() {
    let farm = Farm::with_auth("server", "[pools.default]");
    let (ada, bob) = (lab_member(&farm, "ada").await, lab_member(&farm, "bob").await);
    for owner_waits in [false, true] {
        let run = ada.start(&Job::sh("true")).await;
        let name = run.latest.name.clone();
        let _run = owner_waits.then_some(run);
        let mut execution = reapi::execution_client::ExecutionClient::new(bob.connection.clone());
        let _watching =
            execution.wait_execution(reapi::WaitExecutionRequest { name: name.clone() }).await.unwrap();
        assert_refused(cancel(&bob, &name).await, Code::PermissionDenied, "another user's");
        cancel(&ada, &name).await.unwrap();
        assert!(get(&ada, &name).await.unwrap().done);
        assert_contains(&output_of(&mut farm.command("log")), &[&format!("cancelled the operation {name}")]);
    }
}

#[tokio::test]
async fn an_action_that_another_user_polls_for_goes_on_until_both_have_cancelled_it() {
    let farm = Farm::with_auth("server", "[pools.default]\n[scheduler]\nabandon-after = '1h'");
    let (ada, bob) = (lab_member(&farm, "ada").await, lab_member(&farm, "bob").await);
    for (polling, cancelling) in [(&ada, &bob), (&bob, &ada)] {
        let runs = [ada.start(&Job::sh("true")).await, bob.start(&Job::sh("true")).await];
        let name = runs[0].latest.name.clone();
        assert_eq!(runs[1].latest.name, name);
        drop(runs);
        get(polling, &name).await.unwrap();
        cancel(cancelling, &name).await.unwrap();
        assert_eq!(list(polling, "lab", "done=false").await.unwrap(), [&*name]);
        // The server may not have seen the streams close yet.
        until("the second user's cancellation ends the action", async || {
            cancel(polling, &name).await.unwrap();
            get(polling, &name).await.unwrap().done
        })
        .await;
    }
}

#[tokio::test]
async fn an_action_whose_client_polls_is_not_abandoned() {
    let farm = Farm::start("up --slots 2", "[scheduler]\nabandon-after = '3s'");
    let client = farm.client().await;
    let polled = client.start(&Job::sh("mark started; gate go; exit 3")).await;
    let left = client.start(&Job::sh("mark started; gate go")).await;
    farm.wait_for_marks("started", 2).await;
    let name = polled.latest.name.clone();
    drop((polled, left));
    until("the other is abandoned", async || {
        assert!(!get(&client, &name).await.unwrap().done);
        farm.counts().await.cancelled > 0
    })
    .await;
    let wait = async |timeout| {
        let request = longrunning::WaitOperationRequest { name: name.clone(), timeout };
        operations(&client).wait_operation(request).await.unwrap().into_inner()
    };
    assert!(!wait(Some(protobuf::Duration { seconds: 0, nanos: 1000 })).await.done);
    farm.open_gate("go");
    assert_eq!(response(wait(None).await).result.unwrap().exit_code, 3);
}

#[tokio::test]
async fn a_result_has_no_metadata_of_a_type_that_clients_cannot_know() {
    let farm = Farm::up("");
    let (client, job) = (farm.client().await, Job::sh("true"));
    for result in [client.succeed(&job).await, client.result(job.blobs(client.function).0).await.unwrap()] {
        assert_eq!(result.execution_metadata.unwrap().auxiliary_metadata, []);
    }
}

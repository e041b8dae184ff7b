//! Forwards clients' requests to the leader without decoding them.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, StatusCode, header},
    response::Response,
};
use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use tonic::{Code, Status};

use super::{
    Cluster, Leader, Leadership, leader_changed,
    remote_leader::{RemoteLeader, SECRET_HEADER},
};
use crate::auth::Authenticator;

fn is_held_by(leadership: &Leadership, leader: &Arc<RemoteLeader>) -> bool {
    matches!(leadership, Ok(Leader::Remote(holder)) if Arc::ptr_eq(holder, leader))
}

impl Cluster {
    /// Fails unless this server is the leader, and a forwarded request's `headers` hold the secret of its term.
    pub async fn check_peer_secret(&self, headers: &HeaderMap) -> Result<(), Status> {
        // BLAKE3 hashes compare in constant time.
        let shown = headers.get(SECRET_HEADER).map(|secret| blake3::hash(secret.as_bytes()));
        let is_shown = |secret: &str| !secret.is_empty() && shown == Some(blake3::hash(secret.as_bytes()));
        match self.leader().await {
            Ok(Leader::Local(term)) if is_shown(&term.candidate.secret) => Ok(()),
            _ => Err(leader_changed()),
        }
    }

    /// Sends an authenticated request to `leader`, and returns the leader's response.
    pub async fn forward(
        &self,
        leader: Arc<RemoteLeader>,
        request: Request,
        is_grpc: bool,
    ) -> Result<Response, Status> {
        let (mut head, body) = request.into_parts();
        Authenticator::describe_caller(&mut head);
        head.extensions.clear();
        head.headers.remove(header::HOST);
        let answer = self.send_to(&leader, Request::from_parts(head, body)).await;
        let code = match &answer {
            Ok(response) => {
                response.headers().get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()))
            }
            Err(status) => Some(status.code()),
        };
        // The client will retry, and that is of use only once the farm has a new leader.
        if is_grpc && code == Some(Code::Unavailable) {
            _ = self.wait_for(|leadership| leadership.is_ok() && !is_held_by(leadership, &leader)).await;
        }
        let response = answer?;
        Ok(if code.is_some() {
            // The leader's headers ended its stream, so they must end the client's stream too.
            response.map(|_| Body::empty())
        } else if is_grpc && response.status() == StatusCode::OK {
            response.map(|body| self.relay(leader, body))
        } else {
            response
        })
    }

    /// Sends `request` to `leader`. Gives up as soon as that leader is replaced, since it may be frozen.
    pub(super) async fn send_to(
        &self,
        leader: &Arc<RemoteLeader>,
        request: Request,
    ) -> Result<Response, Status> {
        tokio::select! {
            answer = leader.send(request) => answer,
            () = self.replaced(leader.clone()) => Err(leader_changed()),
        }
    }

    /// Returns a future that ends once `leader` is no longer the leader.
    fn replaced(&self, leader: Arc<RemoteLeader>) -> impl Future<Output = ()> + use<> {
        let mut leadership = self.leadership.subscribe();
        async move { drop(leadership.wait_for(|leadership| !is_held_by(leadership, &leader)).await) }
    }

    /// Passes on the body of a gRPC response, and ends it with UNAVAILABLE if the leader dies or is replaced.
    fn relay(&self, leader: Arc<RemoteLeader>, body: Body) -> Body {
        let start = (BodyStream::new(body), Box::pin(self.replaced(leader.clone())), leader);
        let frames = stream::unfold(Some(start), |state| async move {
            let (mut frames, mut replaced, leader) = state?;
            let status = tokio::select! {
                biased;
                frame = frames.next() => match frame? {
                    Ok(frame) => return Some((Ok::<_, Status>(frame), Some((frames, replaced, leader)))),
                    Err(_) => leader.unreachable("the connection was lost"),
                },
                () = &mut replaced => leader_changed(),
            };
            let mut trailers = HeaderMap::new();
            Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
        });
        Body::new(StreamBody::new(frames))
    }
}

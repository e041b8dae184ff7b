//! The way that calls take to a server.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use tonic::{
    Status,
    body::Body,
    codegen::{
        Service,
        http::{HeaderValue, Request, Response, header::AUTHORIZATION},
    },
    transport::Channel,
};

type Answer = BoxFuture<'static, Result<Response<Body>, Status>>;

#[derive(Clone)]
pub struct Connection(Way);

#[derive(Clone)]
enum Way {
    Remote { channel: Channel, authorization: Option<HeaderValue> },
    Local(Arc<dyn Fn(Request<Body>) -> Answer + Send + Sync>),
}

impl Connection {
    pub fn remote(channel: Channel, authorization: Option<HeaderValue>) -> Self {
        Self(Way::Remote { channel, authorization })
    }

    /// To a server in this process, with no HTTP/2 between.
    pub fn local<F: Future<Output = Response<Body>> + Send + 'static>(
        answer: impl Fn(Request<Body>) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Way::Local(Arc::new(move |request| answer(request).map(Ok).boxed())))
    }
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Body>;
    type Error = Status;
    type Future = Answer;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        match &mut self.0 {
            Way::Remote { channel, .. } => channel.poll_ready(context).map_err(status),
            Way::Local(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, mut request: Request<Body>) -> Answer {
        match &mut self.0 {
            Way::Remote { channel, authorization } => {
                request.headers_mut().extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
                channel.call(request).map_err(status).boxed()
            }
            Way::Local(answer) => answer(request),
        }
    }
}

fn status(error: tonic::transport::Error) -> Status {
    Status::from_error(error.into())
}

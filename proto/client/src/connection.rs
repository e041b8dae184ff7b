//! Carries gRPC calls to a server, either over the network or within this process.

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

type ResponseFuture = BoxFuture<'static, Result<Response<Body>, Status>>;

/// A connection to a server, which any generated gRPC client can use. It is cheap to clone.
#[derive(Clone)]
pub struct Connection(Transport);

#[derive(Clone)]
enum Transport {
    Remote { channel: Channel, authorization: Option<HeaderValue> },
    Local(Arc<dyn Fn(Request<Body>) -> ResponseFuture + Send + Sync>),
}

impl Connection {
    /// Wraps `channel`, and adds `authorization` to each call as its `Authorization` header.
    pub fn remote(channel: Channel, authorization: Option<HeaderValue>) -> Self {
        Self(Transport::Remote { channel, authorization })
    }

    /// Connects to a server in this process. Each request goes straight to `handler`, with no HTTP/2 between.
    pub fn local<F: Future<Output = Response<Body>> + Send + 'static>(
        handler: impl Fn(Request<Body>) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Transport::Local(Arc::new(move |request| handler(request).map(Ok).boxed())))
    }
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Body>;
    type Error = Status;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        match &mut self.0 {
            Transport::Remote { channel, .. } => channel.poll_ready(context).map_err(to_status),
            Transport::Local(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, mut request: Request<Body>) -> ResponseFuture {
        match &mut self.0 {
            Transport::Remote { channel, authorization } => {
                request.headers_mut().extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
                channel.call(request).map_err(to_status).boxed()
            }
            Transport::Local(handler) => handler(request),
        }
    }
}

fn to_status(error: tonic::transport::Error) -> Status {
    Status::from_error(error.into())
}

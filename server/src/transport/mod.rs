//! From a connection to requests whose sender is known: TLS, HTTP, and the gate.

mod authority;
mod port;
mod seats;
mod tls;

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use axum::{Router, body::Body, extract::Request, http::request::Parts, response::Response};
use futures::FutureExt;
use headroom_client::connect::Connection;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tonic::Status;
use tower::ServiceExt;

pub use authority::{Authority, PEER_NAME};
pub use port::{ListenAddress, Port};
pub use seats::Seats;
pub use tls::{Tls, TlsConfig};

use crate::{
    api,
    auth::{Grant, Peer},
    office::{self, Office},
};

/// A connection has this long to make a request that is let in.
const LOBBY_TIME: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 0x16;

pub struct Door {
    pub router: Router,
    pub office: Arc<Office>,
    pub tls: Option<Tls>,
    /// Requests in plain text are served even though there is TLS.
    pub allows_plaintext: bool,
    pub seats: Arc<Seats>,
}

impl Door {
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut count = 0;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    count += 1;
                    let (door, place) = (self.clone(), Arc::new(self.seats.enter(count)));
                    let pushed_out = place.pushed_out.clone();
                    tokio::spawn(pushed_out.run_until_cancelled_owned(async move {
                        if let Err(error) = door.greet(stream, place).await {
                            tracing::debug!("a connection failed: {error}");
                        }
                    }));
                    // Those that were pushed out must get to close before more are accepted.
                    tokio::task::yield_now().await;
                }
                // With no pause, a lack of descriptors would make this spin.
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    /// The worker of `headroom up` may do anything.
    pub fn for_own_worker(&self) -> Connection {
        let (router, grant) = (self.router.clone(), Arc::new(Grant::unlimited("owner")));
        Connection::local(move |mut request| {
            request.extensions_mut().insert(grant.clone());
            router.clone().oneshot(request).map(|Ok(response)| response.map(tonic::body::Body::new))
        })
    }

    async fn greet(self: Arc<Self>, stream: TcpStream, place: Arc<seats::Place>) -> io::Result<()> {
        let (deadline, mut first) = (Instant::now() + LOBBY_TIME, [0]);
        let mut peer = Peer::new(stream.peer_addr()?, stream.local_addr()?);
        stream.set_nodelay(true)?;
        timeout_at(deadline, stream.peek(&mut first)).await??;
        // Plain text is answered too, for health checks and to say that TLS is needed.
        let Some(tls) = self.tls.as_ref().filter(|_| first == [TLS_HANDSHAKE]) else {
            return self.attend(stream, peer, place, deadline).await;
        };
        let stream = timeout_at(deadline, tls.accept(stream)).await??;
        peer.is_encrypted = true;
        peer.certificate =
            stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(tls::common_name);
        self.attend(stream, peer, place, deadline).await
    }

    async fn attend(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        place: Arc<seats::Place>,
        deadline: Instant,
    ) -> io::Result<()> {
        let peer = Arc::new(peer);
        let respond = |request: Request| {
            let (door, peer, place) = (self.clone(), peer.clone(), place.clone());
            async move {
                let (mut head, body) = request.into_parts();
                let (uri, is_forwarded) = (head.uri.clone(), office::is_forwarded(&head));
                let Ok(response) = match door.admit(&peer, &place, &mut head).await {
                    Ok(()) if door.office.may_divert(&head) => {
                        Ok(door.office.route(&door.router, head, body).boxed().await)
                    }
                    Ok(()) => door.router.clone().oneshot(Request::from_parts(head, body)).await,
                    Err(status) => Ok(api::refuse(&head.headers, body, status).await),
                };
                // The server that forwards a request counts it.
                if !is_forwarded {
                    let (service, code) = api::label_answer(uri.path(), &response);
                    door.office.charter.metrics.answered(service, code);
                }
                Ok(response)
            }
        };
        let outstayed = async {
            sleep_until(deadline).await;
            if place.is_seated() {
                std::future::pending::<()>().await;
            }
        };
        converse(stream, respond, outstayed).await
    }

    async fn admit(&self, peer: &Peer, place: &seats::Place, request: &mut Parts) -> Result<(), Status> {
        if api::is_health_check(request.uri.path()) {
            return Ok(());
        }
        // Loopback stays open on a server that chose TLS by itself, so that its owner's commands need no address.
        let is_excused =
            self.allows_plaintext || (matches!(self.tls, Some(Tls::Own(_))) && peer.is_on_loopback());
        if self.tls.is_some() && !peer.is_encrypted && !is_excused {
            return Err(Status::unauthenticated(
                "this server uses TLS. Write its address with grpcs:// or https://",
            ));
        }
        let grant = if office::is_forwarded(request) {
            self.office.check_peer(request).await?;
            self.office.charter.gate.identify_forwarded(request).await?
        } else {
            self.office.charter.gate.identify(peer, request).await?
        };
        request.extensions.insert(grant);
        place.sit()
    }
}

/// Speaks HTTP on `stream` until the client closes it, or `dismissed` ends.
async fn converse<F: Future<Output = Result<Response, Infallible>> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    respond: impl Fn(Request) -> F,
    dismissed: impl Future<Output = ()>,
) -> io::Result<()> {
    let mut builder = Builder::new(TokioExecutor::new());
    // This also ends a connection that is idle between requests.
    builder.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(10));
    builder
        .http2()
        .timer(TokioTimer::new())
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(8 << 20)
        .max_frame_size(256 << 10)
        .max_send_buf_size(1 << 20)
        .max_concurrent_streams(8192)
        // Ctrl-C in a build with many jobs resets hundreds of streams at once.
        .max_pending_accept_reset_streams(8192)
        .max_local_error_reset_streams(None)
        // Pings are how a client that vanished is noticed, and its actions stopped.
        .keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(40));
    let service = hyper::service::service_fn(|request: hyper::Request<_>| respond(request.map(Body::new)));
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    tokio::pin!(connection);
    tokio::select! {
        ended = &mut connection => return ended.map_err(io::Error::other),
        () = dismissed => connection.as_mut().graceful_shutdown(),
    }
    timeout(Duration::from_secs(2), connection).await?.map_err(io::Error::other)
}

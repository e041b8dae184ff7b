//! Accepts connections, does the TLS handshake, and speaks HTTP/1.1 or HTTP/2 on each.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use axum::body::Body;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tower::ServiceExt;

use super::{
    Stack,
    limits::{ConnectionLimiter, TrackedConnection},
    tls::{self, Tls},
};
use crate::auth::Peer;

/// A connection is closed unless it makes an authenticated request within this time.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// A TLS handshake begins with this byte.
const TLS_HANDSHAKE: u8 = 0x16;

/// Serves the server's one port.
pub struct Listener {
    pub stack: Stack,
    pub tls: Option<Tls>,
    pub limiter: Arc<ConnectionLimiter>,
}

impl Listener {
    /// Accepts connections on `socket`, and serves each in a task of its own.
    pub async fn serve(self: Arc<Self>, socket: TcpListener) -> Infallible {
        let mut serial = 0;
        loop {
            match socket.accept().await {
                Ok((stream, _)) => {
                    serial += 1;
                    let (listener, tracked) = (self.clone(), Arc::new(self.limiter.track(serial)));
                    tokio::spawn(tracked.displaced.clone().run_until_cancelled_owned(async move {
                        if let Err(error) = listener.handshake(stream, tracked).await {
                            tracing::debug!("a connection failed: {error}");
                        }
                    }));
                    // The connections that were displaced must get to close before more are accepted.
                    tokio::task::yield_now().await;
                }
                // Without the pause, a lack of descriptors would make this loop spin.
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    /// Does the TLS handshake if the client begins one, and then serves the connection.
    async fn handshake(&self, stream: TcpStream, tracked: Arc<TrackedConnection>) -> io::Result<()> {
        let (deadline, mut first) = (Instant::now() + AUTHENTICATION_TIMEOUT, [0]);
        let mut peer = Peer::new(stream.peer_addr()?, stream.local_addr()?);
        stream.set_nodelay(true)?;
        timeout_at(deadline, stream.peek(&mut first)).await??;
        // A server with TLS answers plain text too, for health checks and to say that TLS is needed.
        let Some(tls) = self.tls.as_ref().filter(|_| first == [TLS_HANDSHAKE]) else {
            return self.serve_http(stream, peer, tracked, deadline).await;
        };
        let stream = timeout_at(deadline, tls.accept(stream)).await??;
        peer.is_encrypted = true;
        peer.certificate =
            stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(tls::common_name);
        self.serve_http(stream, peer, tracked, deadline).await
    }

    /// Serves requests until the client closes `stream`, or until `deadline` if none has been authenticated by then.
    async fn serve_http(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        tracked: Arc<TrackedConnection>,
        deadline: Instant,
    ) -> io::Result<()> {
        let peer = Arc::new(peer);
        let service = hyper::service::service_fn(|mut request: hyper::Request<_>| {
            request.extensions_mut().insert(peer.clone());
            request.extensions_mut().insert(tracked.clone());
            self.stack.clone().oneshot(request.map(Body::new))
        });
        let never_authenticated = async {
            sleep_until(deadline).await;
            if tracked.is_authenticated() {
                std::future::pending::<()>().await;
            }
        };
        let settings = http_settings();
        let connection = settings.serve_connection(TokioIo::new(stream), service);
        tokio::pin!(connection);
        tokio::select! {
            ended = &mut connection => return ended.map_err(io::Error::other),
            () = never_authenticated => connection.as_mut().graceful_shutdown(),
        }
        timeout(Duration::from_secs(2), connection).await?.map_err(io::Error::other)
    }
}

fn http_settings() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    // This timeout also ends a connection that is idle between requests.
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
        // The server notices by these pings that a client has vanished, and then stops its actions.
        .keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(40));
    builder
}

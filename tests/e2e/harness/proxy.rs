//! A TCP proxy that stands for a network link that can fail, or for a load balancer.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use headroom_proto::ByteSize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
};

/// The state of a proxy's link.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    /// Data passes in both directions.
    Up,
    /// Open connections are closed, and so are new ones.
    Down,
    /// Connections stay open, but no data passes.
    Stalled,
}

/// A TCP proxy on a loopback port. It runs as a task of the test's runtime, so a test that blocks needs the
/// `multi_thread` flavour.
pub struct Proxy {
    /// The proxy's own `grpc://` URL.
    pub url: String,
    /// The link's state, which every open connection watches.
    link: watch::Sender<Link>,
    /// The addresses that a new connection tries, in order.
    targets: watch::Sender<Vec<String>>,
    /// The bytes that have passed towards the targets, and those that have come from them.
    bytes: Arc<[AtomicU64; 2]>,
}

impl Proxy {
    /// Starts a proxy to `url`, which is a `grpc://` URL or an `IP:PORT`. Its link is up.
    pub async fn to(url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own = format!("grpc://{}", listener.local_addr().unwrap());
        let ((link, watching), (targets, chosen)) = (watch::channel(Link::Up), watch::channel(Vec::new()));
        let bytes = Arc::<[AtomicU64; 2]>::default();
        let counted = bytes.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, chosen.borrow().clone(), watching.clone(), counted.clone()));
            }
        });
        let proxy = Self { url: own, link, targets, bytes };
        proxy.set_targets(&[url]);
        proxy
    }

    /// Returns the proxy's own `IP:PORT`.
    pub fn address(&self) -> &str {
        self.url.trim_start_matches("grpc://")
    }

    /// Sends each new connection to the first of `urls` that accepts it. Open connections are left alone.
    pub fn set_targets(&self, urls: &[&str]) {
        self.targets.send_replace(urls.iter().map(|url| url.replace("grpc://", "")).collect());
    }

    /// Returns the bytes that clients have sent, and those that they have received, since the last call.
    pub fn take_traffic(&self) -> [ByteSize; 2] {
        self.bytes.each_ref().map(|count| ByteSize(count.swap(0, Relaxed)))
    }

    /// Changes the link's state, for open connections and new ones.
    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

/// Copies data between `client` and the first of `targets` that accepts a connection, as far as `link` allows.
async fn relay(
    mut client: TcpStream,
    targets: Vec<String>,
    mut link: watch::Receiver<Link>,
    bytes: Arc<[AtomicU64; 2]>,
) -> std::io::Result<()> {
    let targets: Vec<std::net::SocketAddr> = targets.iter().map(|target| target.parse().unwrap()).collect();
    let mut server = TcpStream::connect(&*targets).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let copy = futures::future::try_join(
        pass(from_client, to_server, &bytes[0]),
        pass(from_server, to_client, &bytes[1]),
    );
    tokio::pin!(copy);
    loop {
        let state = *link.borrow_and_update();
        tokio::select! {
            changed = link.changed(), if state != Link::Down => changed.map_err(std::io::Error::other)?,
            ended = &mut copy, if state == Link::Up => return ended.map(drop),
            else => return Ok(()),
        }
    }
}

/// Copies one direction of a connection to its end, and adds the bytes to `count`.
async fn pass(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, count: &AtomicU64) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        count.fetch_add(length as u64, Relaxed);
        to.write_all(&buffer[..length]).await?;
    }
    to.shutdown().await
}

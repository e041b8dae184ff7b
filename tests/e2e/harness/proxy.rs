//! A network link that can fail, and a load balancer.

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Up,
    /// Connections are closed.
    Down,
    /// Connections stay open, and nothing passes.
    Stalled,
}

pub struct Proxy {
    pub url: String,
    link: watch::Sender<Link>,
    targets: watch::Sender<Vec<String>>,
}

impl Proxy {
    pub async fn to(url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own = format!("grpc://{}", listener.local_addr().unwrap());
        let ((link, watching), (targets, chosen)) = (watch::channel(Link::Up), watch::channel(Vec::new()));
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, chosen.borrow().clone(), watching.clone()));
            }
        });
        let proxy = Self { url: own, link, targets };
        proxy.aim(&[url]);
        proxy
    }

    pub fn address(&self) -> &str {
        self.url.trim_start_matches("grpc://")
    }

    /// New connections go to the first of these that takes them.
    pub fn aim(&self, urls: &[&str]) {
        self.targets.send_replace(urls.iter().map(|url| url.replace("grpc://", "")).collect());
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn relay(
    mut near: TcpStream,
    targets: Vec<String>,
    mut link: watch::Receiver<Link>,
) -> std::io::Result<()> {
    let targets: Vec<std::net::SocketAddr> = targets.iter().map(|target| target.parse().unwrap()).collect();
    let mut far = TcpStream::connect(&*targets).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let copy = tokio::io::copy_bidirectional(&mut near, &mut far);
    tokio::pin!(copy);
    loop {
        let now = *link.borrow_and_update();
        tokio::select! {
            changed = link.changed(), if now != Link::Down => changed.map_err(std::io::Error::other)?,
            ended = &mut copy, if now == Link::Up => return ended.map(drop),
            else => return Ok(()),
        }
    }
}

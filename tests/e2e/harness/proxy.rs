//! A network link that can fail.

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
}

impl Proxy {
    pub async fn to(url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own = format!("grpc://{}", listener.local_addr().unwrap());
        let (target, (link, watching)) = (url.replace("grpc://", ""), watch::channel(Link::Up));
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, target.clone(), watching.clone()));
            }
        });
        Self { url: own, link }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn relay(mut near: TcpStream, target: String, mut link: watch::Receiver<Link>) -> std::io::Result<()> {
    let mut far = TcpStream::connect(target).await?;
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

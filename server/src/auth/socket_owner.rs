//! Finds out which Unix user is at the other end of a connection from this host.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

/// The kernel's list is read several times, since it can skip a socket while others come and go.
const MAX_SCANS: usize = 4;

/// Returns the owner of the socket at `peer` that is connected to `own`. This blocks.
pub fn find(peer: SocketAddr, own: SocketAddr) -> Option<u32> {
    // Java connects to an IPv4 address through an IPv6 socket.
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().cycle().take(2 * MAX_SCANS);
    let mut lines = tables
        .filter_map(|table| File::open(table).ok())
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.find_map(|line| owner_in(&line, peer, own))
}

fn owner_in(line: &str, peer: SocketAddr, own: SocketAddr) -> Option<u32> {
    let [_, local, remote, _, _, _, _, user, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let is =
        |text, expected: SocketAddr| address(text) == Some((expected.ip().to_canonical(), expected.port()));
    // A socket that has been closed has no inode, and is listed as root's.
    (is(local, peer) && is(remote, own) && inode != "0").then(|| user.parse().ok())?
}

/// Parses an address, which the kernel writes as 32-bit words in the host's byte order.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (host, port) = text.split_once(':')?;
    let words = hex::decode(host).ok()?;
    let bytes: Vec<_> =
        words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn finds_the_owner_of_a_socket_only_while_it_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = listener.local_addr().unwrap();
        let client = TcpStream::connect(own).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(find(peer, own), Some(rustix::process::geteuid().as_raw()));
        drop(client);
        assert_eq!(find(peer, own), None);
    }
}

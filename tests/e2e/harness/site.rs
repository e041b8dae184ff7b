//! A web site on loopback, for the server to download from. It can also act as an HTTP proxy that answers by itself.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

/// The site. It serves its files by the last segment of the path, and has these other paths:
///
/// - `/redirect/URL` redirects to the URL, and `/loop` to itself.
/// - `/endless` sends bytes for ever, `/trickle` does so slowly, and `/short` sends less than it announces.
pub struct Site {
    /// The site's `http://127.0.0.1:PORT`.
    pub url: String,
    /// The first line and the headers of each request so far.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Site {
    /// Starts a site that has `files`. It lasts until the tests end.
    pub fn start(files: Vec<(&'static str, Vec<u8>)>) -> Self {
        let (listener, files) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(files));
        let site =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = site.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (files, requests) = (files.clone(), requests.clone());
                thread::spawn(move || answer(&stream, &files, &requests));
            }
        });
        site
    }

    /// Returns how many requests have contained `phrase`, in their first line or in a header.
    pub fn requests_with(&self, phrase: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(phrase)).count()
    }
}

fn answer(
    mut stream: &TcpStream,
    files: &[(&str, Vec<u8>)],
    requests: &Mutex<Vec<String>>,
) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let head = head.join("\n");
    requests.lock().unwrap().push(head.clone());
    let target = head.split(' ').nth(1).unwrap_or_default();
    let mut reply = |status: &str, header: &str, body: &[u8]| {
        write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n{header}\r\n\r\n")?;
        stream.write_all(body)
    };
    if let Some(url) = target.strip_prefix("/redirect/").or((target == "/loop").then_some(target)) {
        return reply("302 Found", &format!("Location: {url}"), b"");
    }
    let name = target.split('?').next().unwrap().rsplit('/').next().unwrap();
    match (name, files.iter().find(|(known, _)| *known == name)) {
        (_, Some((_, data))) => reply("200 OK", &format!("Content-Length: {}", data.len()), data),
        ("short", _) => reply("200 OK", "Content-Length: 100", b"less"),
        ("endless" | "trickle", _) => {
            reply("200 OK", "Content-Type: application/octet-stream", b"")?;
            loop {
                stream.write_all(&[0; 4096])?;
                thread::sleep(Duration::from_millis(if name == "trickle" { 100 } else { 0 }));
            }
        }
        _ => reply("404 Not Found", "Content-Length: 0", b""),
    }
}

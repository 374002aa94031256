//! A small HTTP server, and a proxy in front of S3 that injects the faults that a test chooses.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Bucket, TIMEOUT};

/// An HTTP request. `head` has the request line and the headers.
pub struct Request {
    pub head: String,
    pub body: Vec<u8>,
}

pub(super) fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = head.lines().filter_map(|line| line.split_once(": "));
    pairs.find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

impl Request {
    pub fn line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }

    fn read(socket: &TcpStream) -> io::Result<Self> {
        let (mut socket, mut request) =
            (BufReader::new(socket), Self { head: String::new(), body: Vec::new() });
        while socket.read_line(&mut request.head)? > 2 {}
        request
            .body
            .resize(request.header("content-length").map_or(0, |len| len.parse().unwrap()), 0);
        socket.read_exact(&mut request.body)?;
        if request.head.ends_with("\r\n\r\n") {
            Ok(request)
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }
}

fn serve_raw(
    answer: impl Fn(Request, &TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for (socket, answer) in listener.incoming().flatten().zip(std::iter::repeat(answer)) {
            thread::spawn(move || answer(Request::read(&socket)?, &socket));
        }
    });
    address
}

fn reply(mut socket: &TcpStream, status: u16, body: &str) -> io::Result<()> {
    let head =
        format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}", body.len());
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes())
}

/// Starts a server on loopback, and returns its address. `answer` gives the status and body of each reply.
pub fn serve(answer: impl Fn(&Request) -> (u16, String) + Send + Sync + 'static) -> SocketAddr {
    serve_raw(move |request, socket| {
        let (status, body) = answer(&request);
        reply(socket, status, &body)
    })
}

/// What the proxy does with one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyAction {
    Pass,
    /// The proxy answers with this status and S3 error code. S3 never sees the request.
    Refuse(u16, &'static str),
    /// The proxy answers with this status and `x-amz-bucket-region`. S3 never sees the request.
    Redirect(u16, &'static str),
    /// S3 never sees the request, and the caller is told that it succeeded.
    Pretend,
    /// S3 carries the request out, and the connection closes without a reply.
    Drop,
    /// The connection closes halfway through the reply's body.
    Cut,
    /// Half of the reply comes, and the rest after this long.
    Stall(Duration),
    /// A bit of the body is flipped. It differs each time, since a repeat would look like a damaged object.
    Corrupt,
}

type Rule = Box<dyn FnMut(&Request) -> ProxyAction + Send>;

/// An HTTP proxy in front of S3. It passes every request on until a test sets a rule.
pub struct HttpProxy {
    /// The same store, reached through the proxy.
    pub bucket: Bucket,
    rule: Arc<Mutex<Rule>>,
    /// The requests that wait, while the proxy holds requests.
    held: Arc<Mutex<Option<Vec<HeldRequest>>>>,
}

/// A request's head, and a sender that lets the request go on when it is dropped.
type HeldRequest = (String, mpsc::Sender<()>);

impl HttpProxy {
    pub fn new(target: &Bucket) -> Self {
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| ProxyAction::Pass)));
        let (shared, server) = (rule.clone(), target.address);
        let held: Arc<Mutex<Option<Vec<HeldRequest>>>> = Arc::default();
        let queue = held.clone();
        let address = serve_raw(move |request, client| {
            let (release, released) = mpsc::channel();
            queue.lock().iter_mut().for_each(|it| it.push((request.head.clone(), release.clone())));
            drop(release);
            let _ = released.recv_timeout(TIMEOUT);
            let verdict = shared.lock()(&request);
            relay(&request, verdict, client, server)
        });
        Self { bucket: Bucket { address, ..target.clone() }, rule, held }
    }

    /// Lets the requests that are held go on, and holds all later ones. So each call ends one round
    /// trip.
    pub fn begin_round_trip(&self) {
        *self.held.lock() = Some(Vec::new());
    }

    /// The heads of the requests that are held, and whose first line contains `text`.
    pub fn held_with(&self, text: &str) -> Vec<Request> {
        let held = self.held.lock();
        let heads = held.iter().flatten().map(|(head, _)| head.clone());
        let requests = heads.map(|head| Request { head, body: Vec::new() });
        requests.filter(|request| request.line().contains(text)).collect()
    }

    /// Lets all requests go on.
    pub fn stop_holding(&self) {
        *self.held.lock() = None;
    }

    /// Sets the rule that decides what happens to each later request.
    pub fn set_rule(&self, rule: impl FnMut(&Request) -> ProxyAction + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }
}

fn relay(
    request: &Request,
    verdict: ProxyAction,
    mut client: &TcpStream,
    server: SocketAddr,
) -> io::Result<()> {
    if let ProxyAction::Refuse(status, code) = verdict {
        return reply(
            client,
            status,
            &format!("<Error><Code>{code}</Code><Message>No</Message></Error>"),
        );
    }
    if verdict == ProxyAction::Pretend {
        return reply(client, 200, "");
    }
    if let ProxyAction::Redirect(status, region) = verdict {
        let headers = format!("x-amz-bucket-region: {region}\r\nContent-Length: 0");
        return write!(client, "HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\n\r\n");
    }
    let (mut server, mut bytes) = (TcpStream::connect(server)?, Vec::new());
    let head = format!("{}\r\nConnection: close\r\n\r\n", request.head.trim_end());
    server.write_all(&[head.as_bytes(), &request.body].concat())?;
    server.read_to_end(&mut bytes)?;
    let body = bytes.windows(4).position(|it| it == b"\r\n\r\n").map_or(0, |at| at + 4);
    let middle = body.midpoint(bytes.len());
    match verdict {
        ProxyAction::Drop => bytes.clear(),
        ProxyAction::Cut => bytes.truncate(middle.min(bytes.len() - 1)),
        ProxyAction::Corrupt => {
            static COUNT: AtomicU8 = AtomicU8::new(0);
            let bit = 1 << (COUNT.fetch_add(1, Relaxed) % 8);
            bytes.iter_mut().skip(middle).take(1).for_each(|byte| *byte ^= bit);
        }
        ProxyAction::Stall(time) => {
            client.write_all(bytes.drain(..middle).as_slice())?;
            thread::sleep(time);
        }
        _ => {}
    }
    client.write_all(&bytes)
}

//! A raw HTTP client, for tests that control each byte of a request, and an `mvm serve` on TCP to call.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Child;

use serde_json::Value;

use super::{Fields, Host, Signal, TIMEOUT, signal, wait_until};

/// One HTTP/1.1 connection. A test sends the parts of a request, and reads the reply, step by step.
pub struct Connection(pub BufReader<TcpStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        super::http::header(&self.head, name)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// The status, and the code of the API's error body.
    #[track_caller]
    pub fn error(&self) -> (u16, String) {
        (self.status, self.json()["error"].text("code").to_owned())
    }
}

impl Connection {
    pub fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends a request's head. `line` is a method and a path, and each header lacks its line ending.
    pub fn begin(&mut self, line: &str, headers: &[&str]) -> &mut Self {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.send(format!("{line} HTTP/1.1\r\nHost: test\r\n{headers}\r\n"))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_ref().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn send_chunk(&mut self, bytes: &[u8]) -> &mut Self {
        self.send([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    /// Reads a reply. Its body is read only if it has a `Content-Length`.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut head = String::new();
        while self.0.read_line(&mut head).unwrap() > 2 {}
        let status = head.get(9..12).expect("it hung up").parse().unwrap();
        let mut reply = Reply { status, head, body: String::new() };
        let len = reply.header("content-length").map_or(0, |len| len.parse().unwrap());
        assert_eq!(self.0.by_ref().take(len).read_to_string(&mut reply.body).unwrap() as u64, len);
        reply
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Reply {
        self.begin(&format!("GET {path}"), &[]).reply()
    }

    pub fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).map(|_| line)
    }

    /// Reads one chunk of a chunked body. The last chunk is empty. `None` means that the body was cut off.
    pub fn chunk(&mut self) -> Option<Vec<u8>> {
        let len = usize::from_str_radix(self.line().ok()?.trim_end(), 16).ok()?;
        let mut bytes = vec![0; len + 2];
        self.0.read_exact(&mut bytes).ok()?;
        bytes.truncate(len);
        Some(bytes)
    }
}

/// An `mvm serve` with the API on a free port, and its log in JSON.
pub struct Served<'a> {
    host: &'a Host,
    child: Child,
    pub address: SocketAddr,
}

impl<'a> Served<'a> {
    pub const TOKEN: &'static str = "0123456789abcdef";
    pub const AUTHORIZATION: &'static str = "Authorization: Bearer 0123456789abcdef";

    /// Starts the daemon and waits until it listens. It takes the place of one that was started on demand.
    pub fn start(host: &'a Host, flags: &str) -> Self {
        fs::write(host.path("tokens"), Self::TOKEN).unwrap();
        let mut command = host
            .command(&format!("serve --listen 0 --token-file tokens --log-format json {flags}"));
        let child = command.stderr(File::create(host.path("serve.log")).unwrap()).spawn().unwrap();
        let mut served = Self { host, child, address: ([0; 4], 0).into() };
        wait_until("it listens", || {
            assert!(served.child.try_wait().unwrap().is_none(), "{:?}", served.log());
            let address =
                served.log().iter().find_map(|line| line["address"].as_str()?.parse().ok());
            address.map(|address| served.address = address).is_some()
        });
        served
    }

    /// The whole lines of the daemon's log so far.
    pub fn log(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.host.path("serve.log")).unwrap();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Sends a whole request, and leaves the reply to be read.
    pub fn begin(&self, line: &str, headers: &[&str], body: &str) -> Connection {
        let (mut connection, len) =
            (Connection::open(self.address), format!("Content-Length: {}", body.len()));
        connection.begin(line, &[&[Self::AUTHORIZATION, &len], headers].concat()).send(body);
        connection
    }

    #[track_caller]
    pub fn call(&self, line: &str, body: &str) -> Reply {
        self.begin(line, &[], body).reply()
    }

    /// Reads one metric. `series` is its name with its labels, as `/metrics` writes them.
    #[track_caller]
    pub fn metric(&self, series: &str) -> u64 {
        let text = self.call("GET /metrics", "").body;
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}")).parse().unwrap()
    }

    pub fn signal(&self, kind: Signal) {
        signal(self.child.id().into(), kind);
    }

    /// Waits until the daemon has exited, which it must do with success.
    #[track_caller]
    pub fn wait(&mut self) {
        assert!(self.child.wait().unwrap().success(), "{:?}", self.log());
    }
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.host.path("serve.log")).unwrap_or_default());
        }
    }
}

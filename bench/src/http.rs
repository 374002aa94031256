//! A minimal blocking HTTP/1.1 client, for Firecracker's API and for the servers of `mvm bench
//! guest`. It has no runtime or thread of its own that would add to their times.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::wait::WaitLimit;

/// A connection that stays open between calls, so that it can be opened before a clock starts.
pub struct Connection<S = UnixStream> {
    stream: S,
    wait_limit: WaitLimit,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: Vec<u8>,
}

impl<S: Read + Write + AsFd> Connection<S> {
    pub fn new(stream: S, wait_limit: WaitLimit) -> Self {
        Self { stream, wait_limit }
    }

    pub fn call(&mut self, method: &str, path: &str, body: Option<&Value>) -> Result<Response> {
        let body = body.map(Value::to_string).unwrap_or_default();
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let (deadline, mut received) = (self.wait_limit.start(), Vec::new());
        self.stream.write_all(request.as_bytes())?;
        loop {
            deadline.read(&mut self.stream, &mut received)?;
            if let Some(response) = Response::parse(&received)? {
                return Ok(response);
            }
        }
    }
}

impl Response {
    /// Parses a response, or returns `None` if `bytes` do not hold all of it yet.
    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(bytes)? else { return Ok(None) };
        let header = |name| head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        // Neither Firecracker nor the workloads' servers send a chunked reply.
        ensure!(header("transfer-encoding").is_none(), "the reply does not state its length");
        let len = match header("content-length") {
            Some(header) => str::from_utf8(header.value)?.parse()?,
            None => 0,
        };
        let status = head.code.unwrap_or_default();
        Ok(bytes[start..].get(..len).map(|body| Self { status, body: body.to_vec() }))
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .with_context(|| format!("cannot read a reply with status {}", self.status))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use serde_json::json;

    use super::*;
    use crate::wait::tests::generous_limit;

    const REPLY: &[u8] = b"HTTP/1.1 404 Not Found\r\ncontent-LENGTH: 7\r\n\r\n{\"a\":1}";

    fn pair() -> (Connection, UnixStream) {
        let (client, server) = UnixStream::pair().unwrap();
        (Connection::new(client, generous_limit()), server)
    }

    #[test]
    fn a_reply_is_complete_only_with_its_last_byte() {
        assert!((0..REPLY.len()).all(|len| Response::parse(&REPLY[..len]).unwrap().is_none()));
        let response = Response::parse(REPLY).unwrap().unwrap();
        assert!(!response.is_success());
        assert_eq!(response.json::<Value>().unwrap(), json!({"a": 1}));
    }

    #[test]
    fn one_connection_carries_several_calls() {
        let (mut connection, mut server) = pair();
        server.write_all(b"HTTP/1.1 204 \r\n\r\n").unwrap();
        assert!(connection.call("PUT", "/a", Some(&json!("é"))).unwrap().is_success());
        server.write_all(REPLY).unwrap();
        assert_eq!(connection.call("GET", "/b", None).unwrap().status, 404);

        drop(connection);
        let mut sent = String::new();
        server.read_to_string(&mut sent).unwrap();
        assert!(sent.starts_with("PUT /a HTTP/1.1\r\nHost: localhost\r\n"), "{sent}");
        assert!(sent.contains("Content-Length: 4\r\n\r\n\"é\"GET /b HTTP/1.1\r\n"), "{sent}");
    }

    #[test]
    fn a_reply_that_is_cut_short_or_streamed_is_an_error() {
        let streamed = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
        for reply in [&REPLY[..REPLY.len() - 1], streamed, b"no HTTP\r\n\r\n"] {
            let (mut connection, mut server) = pair();
            server.write_all(reply).unwrap();
            server.shutdown(Shutdown::Write).unwrap();
            assert!(connection.call("GET", "/", None).is_err());
        }
    }
}

//! The client against a scripted HTTP server, which stands in for the daemon.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::mpsc;
use std::thread;

use tempfile::TempDir;

use crate::api::{self, ErrorCode, Name};
use crate::{BlockingClient, Client, Endpoint, Error, Frame, Progress, StoreOptions};

const REMOVED: &str = r#"{"name": "vm"}"#;

fn vm() -> Name {
    "vm".parse().unwrap()
}

fn listen() -> (UnixListener, Client, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    (UnixListener::bind(&socket).unwrap(), Client::new(Endpoint::unix(socket)), folder)
}

fn response(status: u16, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

/// Reads one request, sends `response`, and returns the request's head.
fn answer(socket: &mut (impl Read + Write), response: &[u8]) -> String {
    let (mut reader, mut head) = (BufReader::new(&mut *socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(reader.read_line(&mut head).unwrap(), 0, "{head}");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    socket.write_all(response).unwrap();
    head
}

/// Returns a client whose first call gets `response`, after which the server hangs up.
fn answering(response: Vec<u8>) -> (Client, TempDir) {
    let (listener, client, folder) = listen();
    thread::spawn(move || answer(&mut listener.accept().unwrap().0, &response));
    (client, folder)
}

#[test]
fn calls_share_a_connection_until_the_daemon_closes_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let client = BlockingClient::new(&Client::new(Endpoint::unix(&path))).unwrap();
    for _daemon in 0..2 {
        let listener = UnixListener::bind(&path).unwrap();
        let server = thread::spawn(move || {
            let mut socket = listener.accept().unwrap().0;
            // A client that opened another connection would now fail, rather than hang.
            drop(listener);
            [(); 3].map(|()| answer(&mut socket, &response(200, REMOVED)))
        });
        let name = vm();
        for _ in 0..3 {
            assert_eq!(client.call(|mvm| mvm.stop_vm(&name)).unwrap().name, name);
        }
        let heads = server.join().unwrap();
        assert!(heads.iter().all(|head| head.starts_with("DELETE /v1/vms/vm HTTP/1.1\r\n")));
        std::fs::remove_file(&path).unwrap();
    }
}

#[tokio::test]
async fn each_kind_of_failure_has_its_own_variant() {
    let stop = async |response: Vec<u8>| {
        let (client, _folder) = answering(response);
        client.stop_vm(&vm()).await.unwrap_err()
    };
    let refusal = r#"{"error": {"code": "not_found", "message": "no such VM"}}"#;
    let error = stop(response(404, refusal)).await;
    assert_eq!(error.code(), Some(ErrorCode::NotFound));
    assert_eq!(error.to_string(), "no such VM");
    assert!(matches!(stop(response(502, "<html>")).await, Error::Status(_)));
    assert!(matches!(stop(response(200, "{}")).await, Error::BadReply(_)));
    assert!(matches!(stop(Vec::new()).await, Error::ConnectionLost));
    let mut cut_short = response(200, REMOVED);
    cut_short.pop();
    assert!(matches!(stop(cut_short).await, Error::ConnectionLost));

    let folder = tempfile::tempdir().unwrap();
    let client = Client::new(Endpoint::unix(folder.path().join("missing")));
    let error = client.list_vms().await.unwrap_err();
    assert!(matches!(&error, Error::Connect(cause) if cause.kind() == ErrorKind::NotFound));
    let error = client.with_token("two\nlines").list_vms().await.unwrap_err();
    assert!(matches!(error, Error::BadRequest(_)));
}

#[tokio::test]
async fn an_unhealthy_host_is_an_answer() {
    let (client, _folder) = answering(response(503, r#"{"ok": false, "problems": ["kvm"]}"#));
    assert_eq!(client.get_health().await.unwrap().problems, ["kvm"]);
}

#[tokio::test]
async fn progress_reaches_the_callback_and_only_a_last_event_ends_the_call() {
    const PROGRESS: &str = r#"{"progress": {"done_bytes": 1, "total_bytes": 2, "waiting": "503"}}"#;
    let restore = async |last_line: &str| {
        let (client, _folder) = answering(response(200, &format!("{PROGRESS}\n{last_line}")));
        let (sender, reports) = mpsc::channel();
        let client = client.with_progress(move |progress| sender.send(progress).unwrap());
        let result = client.restore_snapshot(&vm(), &api::RestoreSnapshot::default()).await;
        let expected = Progress { done_bytes: 1, total_bytes: 2, waiting: Some("503".to_owned()) };
        assert_eq!(Vec::from_iter(reports.try_iter()), [expected]);
        result
    };
    assert!(restore("{\"result\": []}\n").await.unwrap().is_empty());
    let failure = "{\"error\": {\"code\": \"host_full\", \"message\": \"\"}}\n";
    assert_eq!(restore(failure).await.unwrap_err().code(), Some(ErrorCode::HostFull));
    assert!(matches!(restore("").await, Err(Error::ConnectionLost)));
}

#[tokio::test]
async fn the_token_and_the_store_go_in_headers() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = Endpoint::tcp(listener.local_addr().unwrap().to_string());
    let server =
        thread::spawn(move || answer(&mut listener.accept().unwrap().0, &response(200, REMOVED)));
    let store = StoreOptions {
        url: Some(api::StoreUrl("/a b".to_owned())),
        key: Some(api::KeySource("none".to_owned())),
        compression: Some(false),
        environment: vec![("AWS_PROFILE".to_owned(), "x&y".to_owned())],
    };
    let client = Client::new(endpoint).with_token("secret").with_store(&store);
    client.remove_snapshot(&vm(), true).await.unwrap();
    let head = server.join().unwrap();
    for line in [
        "DELETE /v1/snapshots/vm?force=true HTTP/1.1",
        "authorization: Bearer secret",
        "mvm-store: url=%2Fa+b&key=none&compression=false&AWS_PROFILE=x%26y",
    ] {
        assert!(head.lines().any(|found| found == line), "{head}");
    }
}

#[test]
fn a_stream_carries_frames_both_ways_and_keeps_those_that_came_with_the_head() {
    fn echo(mut socket: impl Read + Write) {
        let mut first =
            b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: mvm-stream\r\n\r\n".to_vec();
        Frame::Output(b"early ".to_vec()).write_to(&mut first).unwrap();
        answer(&mut socket, &first);
        let Frame::Input(input) = Frame::read_from(&mut socket).unwrap() else {
            panic!("no input")
        };
        Frame::Output(input).write_to(&mut socket).unwrap();
        Frame::Exit { status: 3, message: String::new() }.write_to(&mut socket).unwrap();
    }
    let (unix, over_unix, _folder) = listen();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let over_tcp = Client::new(Endpoint::tcp(tcp.local_addr().unwrap().to_string()));
    thread::spawn(move || echo(unix.accept().unwrap().0));
    thread::spawn(move || echo(tcp.accept().unwrap().0));
    let (name, request) = (vm(), api::Exec::default());
    for client in [over_unix, over_tcp] {
        let client = BlockingClient::new(&client).unwrap();
        let stream = client.call(|mvm| mvm.exec_stream(&name, &request)).unwrap();
        stream.send(&Frame::Input(b"late".to_vec())).unwrap();
        let output = stream.collect_output().unwrap();
        assert_eq!((output.status, output.stdout.as_str()), (3, "early late"));
    }
}

#[test]
fn tls_needs_a_certificate_to_trust() {
    let error = Endpoint::tls("localhost:1", b"no PEM").err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

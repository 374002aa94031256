//! One real MinIO on loopback, with a prefix for each test.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::wait_until;

/// It cleans up when its input closes, which is when this process ends, however that happens.
const SCRIPT: &str = r#"
    data=$(mktemp -d)
    mkdir "$data/disk" "$data/disk/tests"
    HOME=$data minio server --quiet --address "$0" "$data/disk" >&2 &
    read -r _
    kill -KILL $!
    wait
    rm -rf "$data"
"#;

static SERVER: LazyLock<(SocketAddr, Child)> = LazyLock::new(|| {
    let found = Command::new("minio").arg("--version").output();
    assert!(found.is_ok(), "minio is not on the PATH; run the tests with scripts/test");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let child = Command::new("sh")
        .args(["-c", SCRIPT, &address.to_string()])
        .envs([("MINIO_ROOT_USER", Bucket::KEY), ("MINIO_ROOT_PASSWORD", Bucket::SECRET)])
        .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("MinIO is ready", || is_ready(address).unwrap_or(false));
    (address, child)
});

/// An anonymous request gets 503 while MinIO starts, and 403 from then on.
fn is_ready(address: SocketAddr) -> std::io::Result<bool> {
    let (mut socket, mut reply) = (TcpStream::connect(address)?, String::new());
    socket.write_all(b"GET /tests/ HTTP/1.0\r\nHost: minio\r\n\r\n")?;
    socket.read_to_string(&mut reply)?;
    Ok(reply.starts_with("HTTP/1.0 403"))
}

#[derive(Clone)]
pub struct Bucket {
    pub url: String,
    pub address: SocketAddr,
}

impl Bucket {
    pub const KEY: &str = "tester";
    pub const SECRET: &str = "only-for-tests";

    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self { url: format!("s3://tests/store/{}", NEXT.fetch_add(1, Relaxed)), address: SERVER.0 }
    }

    pub fn environment(&self) -> [(&'static str, String); 4] {
        [
            ("MVM_STORE", self.url.clone()),
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", Self::KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET.to_owned()),
        ]
    }
}

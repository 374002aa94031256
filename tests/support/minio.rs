//! One real MinIO on loopback, with a prefix for each test. `MVM_TEST_S3=seaweedfs` runs SeaweedFS
//! instead.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use super::{free_address, run, wait_until};

/// Runs the server, and kills it and removes its files when the script's input closes. That happens
/// when this process ends, however it ends.
const SCRIPT: &str = r#"
    export HOME=$(mktemp -d)
    mkdir "$HOME/disk"
    "$@" >&2 &
    read -r _
    kill -KILL $!
    wait
    rm -rf "$HOME"
"#;

static SERVER: LazyLock<(SocketAddr, Child)> = LazyLock::new(|| {
    let address = free_address();
    let line = match std::env::var("MVM_TEST_S3").as_deref() {
        Ok("seaweedfs") => seaweedfs(address),
        _ => format!("minio server --quiet --address {address} ~/disk"),
    };
    let program = line.split(' ').next().unwrap();
    assert!(
        Command::new(program).arg("--help").output().is_ok(),
        "{program} is not on the PATH; run scripts/setup"
    );
    let child = Command::new("sh")
        .args(["-c", SCRIPT, "sh", "sh", "-c", &format!("exec {line}")])
        .envs([("MINIO_ROOT_USER", Bucket::KEY), ("MINIO_ROOT_PASSWORD", Bucket::SECRET)])
        .envs([("AWS_ACCESS_KEY_ID", Bucket::KEY), ("AWS_SECRET_ACCESS_KEY", Bucket::SECRET)])
        .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let put = |path: &str| {
        curl().args(["-X", "PUT", "-d", "", &format!("http://{address}/{path}")]).output().unwrap()
    };
    wait_until("the S3 server takes an object", || {
        (put("tests"), put("tests/ready").status.success()).1
    });
    (address, child)
});

/// Gives the tests in the lab the port of the server outside. A server would take minutes to start inside.
pub(super) const PORT_VARIABLE: &str = "MVM_TEST_S3_PORT";

pub(super) fn address() -> SocketAddr {
    let forwarded = |port: String| ([127, 0, 0, 1], port.parse().unwrap()).into();
    std::env::var(PORT_VARIABLE).map_or_else(|_| SERVER.0, forwarded)
}

fn seaweedfs(address: SocketAddr) -> String {
    let ports = [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
    ];
    let ports: String =
        ports.iter().map(|flag| format!(" -{flag}={}", free_address().port())).collect();
    format!(
        "weed server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=$HOME/disk -master.telemetry=false -volume.max=100 \
         -master.volumeSizeLimitMB=512 -s3.port.iceberg=0 -filer.localSocket=$HOME/filer -s3.localSocket=$HOME/s3 \
         -s3.port={}{ports}",
        address.port()
    )
}

fn curl() -> Command {
    let mut command = Command::new("curl");
    command.args([
        "-fsS",
        "--noproxy",
        "*",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ]);
    command.args(["-u", &format!("{}:{}", Bucket::KEY, Bucket::SECRET)]);
    command
}

/// One test's store: a random prefix in the shared server's bucket.
#[derive(Clone)]
pub struct Bucket {
    pub url: String,
    pub address: SocketAddr,
}

impl Bucket {
    pub const KEY: &str = "tester";
    pub const SECRET: &str = "only-for-tests";

    pub fn new() -> Self {
        let prefix = RandomState::new().hash_one(());
        Self { url: format!("s3://tests/store/{prefix:x}"), address: address() }
    }

    /// Runs curl on a key of this store, which may contain curl's URL patterns.
    pub fn curl(&self, flags: &[&str], key: &str) -> String {
        run(curl().args(flags).arg(format!(
            "http://{}/{}/{key}",
            self.address,
            &self.url["s3://".len()..]
        )))
    }

    /// The first thousand of this store's keys.
    pub fn keys(&self) -> Vec<String> {
        let prefix = format!("{}/", &self.url["s3://tests/".len()..]);
        let url = format!(
            "http://{}/tests?list-type=2&prefix={}",
            self.address,
            prefix.replace('/', "%2F")
        );
        let listing = run(curl().arg(url));
        listing
            .split(&format!("<Key>{prefix}"))
            .skip(1)
            .map(|rest| rest.split('<').next().unwrap().to_owned())
            .collect()
    }

    /// The variables with which `mvm` uses this store.
    pub fn environment(&self) -> [(&'static str, String); 4] {
        [
            ("MVM_STORE", self.url.clone()),
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", Self::KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET.to_owned()),
        ]
    }
}

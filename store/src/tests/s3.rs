//! The S3 client's settings, against a stand-in on loopback that holds no objects.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "first"), ("AWS_SECRET_ACCESS_KEY", "s")];

struct Bench {
    home: TempDir,
    stores: Stores,
    endpoint: String,
    /// The one access key that the server accepts.
    accepted: Arc<Mutex<&'static str>>,
}

impl Bench {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(".aws")).unwrap();
        let stores = Stores::new(home.path().join("cache"));
        let bench = Self { home, stores, endpoint, accepted: Arc::new(Mutex::new("first")) };
        tokio::spawn(serve(listener, bench.accepted.clone()));
        bench
    }

    fn write(&self, file: &str, text: &str) -> PathBuf {
        let path = self.home.path().join(file);
        fs::write(&path, text).unwrap();
        path
    }

    async fn open(&self, variables: &[(&str, &str)]) -> Result<Store> {
        let home = self.home.path().to_str().unwrap();
        let fixed = [("HOME", home), ("AWS_ENDPOINT_URL", &self.endpoint)];
        let aws = variables.iter().chain(&fixed).map(|&(k, v)| (k.to_owned(), v.to_owned()));
        self.stores
            .open(&StoreConfig::new("s3://b/p".parse().unwrap(), aws.collect(), KeySource::None))
            .await
    }

    async fn request(&self, variables: &[(&str, &str)]) -> Result<(), String> {
        let store = self.open(variables).await.map_err(|error| error.to_string())?;
        store.root().await.map(drop).map_err(|error| error.to_string())
    }
}

async fn serve(listener: TcpListener, accepted: Arc<Mutex<&'static str>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).await.is_ok_and(|len| len > 2) {}
        let known = head.contains(&format!("Credential={}/", accepted.lock()));
        let (status, code) = if known { (404, "NoSuchKey") } else { (403, "InvalidAccessKeyId") };
        let body = format!("<Error><Code>{code}</Code><Message>No</Message></Error>");
        let head =
            format!("HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.ok();
    }
}

#[tokio::test]
async fn a_bad_ca_bundle_is_refused_by_name() {
    let (bench, good) = (Bench::new().await, include_str!("ca.pem"));
    let not_der = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let path = bench.home.path().join("ca.pem");
    let variables = [KEYS[0], KEYS[1], ("AWS_CA_BUNDLE", path.to_str().unwrap())];
    for (text, why) in [
        ("", "it holds no certificate in PEM form"),
        ("text", "it holds no certificate in PEM form"),
        (&good[..200], "its certificate 1 is malformed"),
        (&format!("{good}{not_der}"), "its certificate 2 is malformed"),
    ] {
        bench.write("ca.pem", text);
        let expected = format!("cannot use AWS_CA_BUNDLE {}: {why}", path.display());
        assert_eq!(bench.request(&variables).await, Err(expected));
    }
    bench.write("ca.pem", good);
    bench.request(&variables).await.unwrap();
}

#[tokio::test]
async fn no_value_of_a_variable_panics() {
    let bench = Bench::new().await;
    let names = "ACCESS_KEY_ID SECRET_ACCESS_KEY SESSION_TOKEN ACCOUNT_ID REGION DEFAULT_REGION PROFILE \
        MAX_ATTEMPTS RETRY_MODE DEFAULTS_MODE SDK_UA_APP_ID EXECUTION_ENV USE_FIPS_ENDPOINT \
        USE_DUALSTACK_ENDPOINT CONFIG_FILE SHARED_CREDENTIALS_FILE CA_BUNDLE AUTH_SCHEME_PREFERENCE \
        REQUEST_CHECKSUM_CALCULATION REQUEST_MIN_COMPRESSION_SIZE_BYTES SIGV4A_SIGNING_REGION_SET";
    for name in names.split(' ').map(|name| format!("AWS_{name}")) {
        for value in ["0", "a\r", "é ü", "sigv4a"] {
            if let Err(error) = bench.request(&[KEYS[0], KEYS[1], (&name, value)]).await {
                assert!(!error.contains('\n'), "{error}");
            }
        }
    }
}

#[tokio::test]
async fn bad_settings_in_a_profile_are_refused_by_name() {
    let keys = "aws_access_key_id=first\naws_secret_access_key=s";
    let process =
        r#"credential_process=printf %s '{"Version":1,"AccessKeyId":"a\n","SecretAccessKey":"s"}'"#;
    for (profile, expected) in [
        (format!("{keys}\nretry_mode=legacy"), None),
        (format!("{keys}\nmax_attempts=0"), Some("max_attempts of the AWS profile \"default\"")),
        (format!("{keys}\nregion=a\n b"), Some("region of the AWS profile \"default\"")),
        (
            "role_arn=r\nsource_profile=b\n[profile b]\naws_access_key_id=a\n b".to_owned(),
            Some("aws_access_key_id of the AWS profile \"b\""),
        ),
        (process.to_owned(), Some("the credentials hold a line break")),
    ] {
        let bench = Bench::new().await;
        bench.write(".aws/config", &format!("[default]\n{profile}\n"));
        match (bench.request(&[]).await, expected) {
            (Ok(()), None) => {}
            (Err(error), Some(expected)) if error.contains(expected) => {}
            (other, _) => panic!("{profile}: {other:?}"),
        }
    }
}

fn profile(key: &str) -> String {
    format!("[default]\naws_access_key_id={key}\naws_secret_access_key=s\n")
}

#[tokio::test]
async fn opening_sees_at_once_that_a_file_was_changed_or_deleted() {
    for (file, variables) in [
        (".aws/credentials", &[][..]),
        (".aws/config", &[]),
        ("keys", &[("AWS_SHARED_CREDENTIALS_FILE", "~/keys")]),
        ("keys", &[("AWS_CONFIG_FILE", "~/keys")]),
    ] {
        let bench = Bench::new().await;
        let path = bench.write(file, &profile("first"));
        let config = bench.open(variables).await.unwrap().config().clone();
        let clients = async || bench.stores.clients(&config, "b", "p").await.unwrap();
        // While nothing changes, handles come to share one client.
        while !Arc::ptr_eq(&clients().await, &clients().await) {}
        let old = bench.open(variables).await.unwrap();
        old.root().await.unwrap();

        bench.write(file, &profile("other"));
        assert!(bench.request(variables).await.unwrap_err().contains("InvalidAccessKeyId"));
        bench.write(file, &profile("first"));
        bench.request(variables).await.unwrap();
        fs::remove_file(path).unwrap();
        assert!(bench.request(variables).await.unwrap_err().contains("no credentials"));
        old.root().await.unwrap();
    }
}

#[tokio::test]
async fn opening_sees_at_once_that_the_ca_bundle_was_changed() {
    let bench = Bench::new().await;
    let path = bench.write("ca.pem", include_str!("ca.pem"));
    let variables = [KEYS[0], KEYS[1], ("AWS_CA_BUNDLE", path.to_str().unwrap())];
    bench.request(&variables).await.unwrap();
    bench.write("ca.pem", "");
    assert!(bench.request(&variables).await.unwrap_err().contains("no certificate"));
}

#[tokio::test]
async fn a_handle_that_is_refused_picks_up_rotated_keys() {
    let bench = Bench::new().await;
    bench.write(".aws/credentials", &profile("first"));
    let store = bench.open(&[]).await.unwrap();
    store.root().await.unwrap();

    *bench.accepted.lock() = "other";
    assert!(matches!(store.root().await, Err(Error::Refused { .. })));
    bench.write(".aws/credentials", &profile("other"));
    store.root().await.unwrap();
}

#[tokio::test]
async fn a_handle_that_is_refused_asks_its_credential_process_again() {
    let bench = Bench::new().await;
    let json = |key| format!(r#"{{"Version":1,"AccessKeyId":"{key}","SecretAccessKey":"s"}}"#);
    let path = bench.write("keys", &json("first"));
    bench.write(".aws/config", &format!("[default]\ncredential_process=cat {}\n", path.display()));
    let store = bench.open(&[]).await.unwrap();
    *bench.accepted.lock() = "other";
    assert!(matches!(store.root().await, Err(Error::Refused { .. })));
    bench.write("keys", &json("other"));
    let accepted = async { while store.root().await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(30), accepted).await.unwrap();
}

#[tokio::test]
async fn missing_credentials_are_explained_in_full_every_time() {
    for (variables, name) in [(&[][..], "default"), (&[("AWS_PROFILE", "typo")], "typo")] {
        let bench = Bench::new().await;
        bench.write(".aws/credentials", &profile("first").replace("default", "work"));
        let expected = format!(
            "access to s3://b/p/mvm-store.json was refused: there are no credentials in \
             AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, nor for the profile \"{name}\" in \
             {0}/.aws/credentials or {0}/.aws/config; check the AWS credentials and region",
            bench.home.path().display()
        );
        let store = bench.open(variables).await.unwrap();
        for _ in 0..10 {
            assert_eq!(store.root().await.unwrap_err().to_string(), expected);
        }
    }
}

#[tokio::test]
async fn a_file_that_does_not_parse_is_explained_in_full_every_time() {
    let bench = Bench::new().await;
    bench.write(".aws/credentials", "[default\n");
    let store = bench.open(&[]).await.unwrap();
    for _ in 0..10 {
        let error = store.root().await.unwrap_err().to_string();
        assert!(
            error.contains(".aws/credentials or") && error.contains("could not parse"),
            "{error}"
        );
    }
}

//! The S3 client's settings, against a stand-in on loopback that holds no objects.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "first"), ("AWS_SECRET_ACCESS_KEY", "s")];

struct Fixture {
    home: TempDir,
    stores: Stores,
    endpoint: String,
    /// The one access key that the server accepts.
    accepted: Arc<Mutex<&'static str>>,
}

impl Fixture {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(".aws")).unwrap();
        let stores = Stores::new(home.path().join("cache"));
        let fixture = Self { home, stores, endpoint, accepted: Arc::new(Mutex::new("first")) };
        tokio::spawn(serve(listener, fixture.accepted.clone()));
        fixture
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
        store.format_file().await.map(drop).map_err(|error| error.to_string())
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
    let (fixture, good) = (Fixture::new().await, include_str!("ca.pem"));
    let not_der = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let path = fixture.home.path().join("ca.pem");
    let variables = [KEYS[0], KEYS[1], ("AWS_CA_BUNDLE", path.to_str().unwrap())];
    for (text, why) in [
        ("", "it holds no certificate in PEM form"),
        ("text", "it holds no certificate in PEM form"),
        (&good[..200], "its certificate 1 is malformed"),
        (&format!("{good}{not_der}"), "its certificate 2 is malformed"),
    ] {
        fixture.write("ca.pem", text);
        let expected = format!("cannot use AWS_CA_BUNDLE {}: {why}", path.display());
        assert_eq!(fixture.request(&variables).await, Err(expected));
    }
    fixture.write("ca.pem", good);
    fixture.request(&variables).await.unwrap();
}

#[tokio::test]
async fn no_value_of_a_variable_panics() {
    let fixture = Fixture::new().await;
    let names = "ACCESS_KEY_ID SECRET_ACCESS_KEY SESSION_TOKEN ACCOUNT_ID REGION DEFAULT_REGION PROFILE \
        MAX_ATTEMPTS RETRY_MODE DEFAULTS_MODE SDK_UA_APP_ID EXECUTION_ENV USE_FIPS_ENDPOINT \
        USE_DUALSTACK_ENDPOINT CONFIG_FILE SHARED_CREDENTIALS_FILE CA_BUNDLE AUTH_SCHEME_PREFERENCE \
        REQUEST_CHECKSUM_CALCULATION REQUEST_MIN_COMPRESSION_SIZE_BYTES SIGV4A_SIGNING_REGION_SET";
    for name in names.split(' ').map(|name| format!("AWS_{name}")) {
        for value in ["0", "a\r", "é ü", "sigv4a"] {
            if let Err(error) = fixture.request(&[KEYS[0], KEYS[1], (&name, value)]).await {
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
        let fixture = Fixture::new().await;
        fixture.write(".aws/config", &format!("[default]\n{profile}\n"));
        match (fixture.request(&[]).await, expected) {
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
        let fixture = Fixture::new().await;
        let path = fixture.write(file, &profile("first"));
        let config = fixture.open(variables).await.unwrap().config().clone();
        let shared_client = async || fixture.stores.shared_client(&config, "b", "p").await.unwrap();
        // While nothing changes, handles come to share one client.
        while !Arc::ptr_eq(&shared_client().await, &shared_client().await) {}
        let old = fixture.open(variables).await.unwrap();
        old.format_file().await.unwrap();

        fixture.write(file, &profile("other"));
        assert!(fixture.request(variables).await.unwrap_err().contains("InvalidAccessKeyId"));
        fixture.write(file, &profile("first"));
        fixture.request(variables).await.unwrap();
        fs::remove_file(path).unwrap();
        assert!(fixture.request(variables).await.unwrap_err().contains("no credentials"));
        old.format_file().await.unwrap();
    }
}

#[tokio::test]
async fn opening_sees_at_once_that_the_ca_bundle_was_changed() {
    let fixture = Fixture::new().await;
    let path = fixture.write("ca.pem", include_str!("ca.pem"));
    let variables = [KEYS[0], KEYS[1], ("AWS_CA_BUNDLE", path.to_str().unwrap())];
    fixture.request(&variables).await.unwrap();
    fixture.write("ca.pem", "");
    assert!(fixture.request(&variables).await.unwrap_err().contains("no certificate"));
}

#[tokio::test]
async fn a_handle_that_is_refused_picks_up_rotated_keys() {
    let fixture = Fixture::new().await;
    fixture.write(".aws/credentials", &profile("first"));
    let store = fixture.open(&[]).await.unwrap();
    store.format_file().await.unwrap();

    *fixture.accepted.lock() = "other";
    assert!(matches!(store.format_file().await, Err(Error::Refused { .. })));
    fixture.write(".aws/credentials", &profile("other"));
    store.format_file().await.unwrap();
}

#[tokio::test]
async fn a_handle_that_is_refused_asks_its_credential_process_again() {
    let fixture = Fixture::new().await;
    let json = |key| format!(r#"{{"Version":1,"AccessKeyId":"{key}","SecretAccessKey":"s"}}"#);
    let path = fixture.write("keys", &json("first"));
    fixture
        .write(".aws/config", &format!("[default]\ncredential_process=cat {}\n", path.display()));
    let store = fixture.open(&[]).await.unwrap();
    *fixture.accepted.lock() = "other";
    assert!(matches!(store.format_file().await, Err(Error::Refused { .. })));
    fixture.write("keys", &json("other"));
    let accepted = async { while store.format_file().await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(30), accepted).await.unwrap();
}

#[tokio::test]
async fn missing_credentials_are_explained_in_full_every_time() {
    for (variables, name) in [(&[][..], "default"), (&[("AWS_PROFILE", "typo")], "typo")] {
        let fixture = Fixture::new().await;
        fixture.write(".aws/credentials", &profile("first").replace("default", "work"));
        let expected = format!(
            "access to s3://b/p/mvm-store.json was refused: there are no credentials in \
             AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, nor for the profile \"{name}\" in \
             {0}/.aws/credentials or {0}/.aws/config; check the AWS credentials and region",
            fixture.home.path().display()
        );
        let store = fixture.open(variables).await.unwrap();
        for _ in 0..10 {
            assert_eq!(store.format_file().await.unwrap_err().to_string(), expected);
        }
    }
}

#[tokio::test]
async fn a_file_that_does_not_parse_is_explained_in_full_every_time() {
    let fixture = Fixture::new().await;
    fixture.write(".aws/credentials", "[default\n");
    let store = fixture.open(&[]).await.unwrap();
    for _ in 0..10 {
        let error = store.format_file().await.unwrap_err().to_string();
        assert!(
            error.contains(".aws/credentials or") && error.contains("could not parse"),
            "{error}"
        );
    }
}

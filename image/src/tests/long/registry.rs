//! Pulls from a real `docker-registry` on loopback, which `skopeo` fills.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use mvm_api::ErrorCode;
use serde_json::{Value, json};

use crate::tests::support::*;
use crate::{Error, Reference, Source};

struct Registry {
    process: Child,
    host: String,
}

impl Registry {
    /// With `guarded`, it serves only `user` with the password `secret`.
    fn start(fixture: &Fixture, guarded: bool) -> Self {
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": fixture.path("registry")}},
            "http": {"addr": "127.0.0.1:0"},
        });
        if guarded {
            fixture.shell("htpasswd -Bbc users user secret 2>&1");
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": fixture.path("users")}});
        }
        let log = File::create(fixture.path("registry.log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(fixture.write("registry.yml", config.to_string()));
        // Newer versions export traces unless told not to.
        command.env("OTEL_TRACES_EXPORTER", "none").stdout(log.try_clone().unwrap()).stderr(log);
        let mut registry = Self { process: command.spawn().unwrap(), host: String::new() };

        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let log = fs::read_to_string(fixture.path("registry.log")).unwrap();
            let announced = log.split_once("listening on ").and_then(|(_, s)| s.split_once('"'));
            if let Some((host, _)) = announced {
                registry.host = host.to_owned();
                return registry;
            }
            let is_running = registry.process.try_wait().unwrap().is_none();
            assert!(is_running && Instant::now() < deadline, "the registry did not start: {log}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn push(&self, fixture: &Fixture, from: &str, to: &str) {
        let options = "--all --dest-tls-verify=false --dest-creds user:secret";
        fixture.skopeo_copy(&format!("{options} {from} docker://{}/{to}", self.host));
    }

    fn reference(&self, name: &str) -> Reference {
        format!("{}/{name}", self.host).parse().unwrap()
    }

    fn source(&self, name: &str) -> Source {
        Source::Registry { reference: self.reference(name), credentials: None }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }
}

fn image(layout: &Layout, name: &str, config: Value) -> Value {
    let layers = [tar([file("base", noise("base", MIB))]), tar([file(name, "1")])];
    layout.image(&layers, Compression::Gzip, config)
}

fn digest(descriptor: &Value) -> &str {
    descriptor["digest"].as_str().unwrap()
}

#[test]
fn a_tag_is_followed_and_a_digest_stays() {
    let fixture = Fixture::new();
    let (registry, mut layout) =
        (Registry::start(&fixture, false), Layout::new(fixture.path("oci")));
    let old = image(&layout, "old", config());
    layout.tag("old", old.clone());
    layout.tag("new", image(&layout, "new", config()));
    let local = |source| Fixture::new().import(fixture.path(source)).id;
    let pull = |name: &str| fixture.try_import(registry.source(name)).unwrap();

    registry.push(&fixture, "oci:oci:old", "team/app:latest");
    assert_eq!(pull("team/app").image.id, local("oci:old"));
    assert_eq!(pull("team/app").stored_bytes, 0);
    registry.push(&fixture, "oci:oci:new", "team/app:latest");
    assert_eq!(pull("team/app").image.id, local("oci:new"));
    assert_eq!(pull(&format!("team/app:latest@{}", digest(&old))).image.id, local("oci:old"));

    for absent in ["team/app:absent", "absent", &format!("team/app@sha256:{}", "0".repeat(64))] {
        assert_fails(
            &fixture.refuse(registry.source(absent)),
            ErrorCode::BadImage,
            "the registry has no",
        );
    }
}

#[test]
fn an_index_of_either_format_yields_the_amd64_image() {
    let fixture = Fixture::new();
    let (registry, mut layout) =
        (Registry::start(&fixture, false), Layout::new(fixture.path("oci")));
    let arm = image(&layout, "arm", json!({"os": "linux", "architecture": "arm64"}));
    let amd = image(&layout, "amd", config());
    let listed = [for_platform(arm, "linux/arm64"), for_platform(amd, "linux/amd64")];
    let index = layout.index(&listed);
    layout.tag("both", index.clone());
    layout.tag("arm", layout.index(&listed[..1]));
    registry.push(&fixture, "oci:oci:both", "app:oci");
    registry.push(&fixture, "--format v2s2 oci:oci:both", "app:docker");
    registry.push(&fixture, "oci:oci:arm", "app:arm");

    assert_fails(
        &fixture.refuse(registry.source("app:arm")),
        ErrorCode::BadImage,
        "is for linux/arm64",
    );
    for name in ["app:oci", "app:docker", &format!("app@{}", digest(&index))] {
        let image = fixture.try_import(registry.source(name)).unwrap().image;
        assert_eq!(names(&fixture.list(&image)), ["amd", "base"], "{name}");
    }
}

#[test]
fn a_guarded_registry_takes_the_credentials_of_a_login() {
    let fixture = Fixture::new();
    let registry = Registry::start(&fixture, true);
    fixture.layout("oci", &[tar([file("a", "1")])], Compression::Zstd);
    registry.push(&fixture, "oci:oci:v1", "app:v1");
    let login = "login --tls-verify=false --authfile config.json -u user -p secret";
    fixture.shell(&format!("skopeo {login} {}", registry.host));
    let credentials =
        registry.reference("app").credentials_in(&fixture.path("config.json")).unwrap();
    let source =
        |credentials| Source::Registry { reference: registry.reference("app:v1"), credentials };

    let mut wrong = credentials.clone().unwrap();
    wrong.password = "guessed".into();
    assert_fails(&fixture.refuse(source(None)), ErrorCode::RegistryFailed, "without credentials");
    assert_fails(
        &fixture.refuse(source(Some(wrong))),
        ErrorCode::RegistryFailed,
        "with the credentials given",
    );
    let image = fixture.try_import(source(credentials)).unwrap().image;
    assert_eq!(names(&fixture.list(&image)), ["a"]);
}

#[test]
fn a_layer_that_the_registry_has_damaged_is_refused() {
    let fixture = Fixture::new();
    let (registry, mut layout) =
        (Registry::start(&fixture, false), Layout::new(fixture.path("oci")));
    let image = image(&layout, "a", config());
    layout.tag("v1", image.clone());
    registry.push(&fixture, "oci:oci:v1", "app:v1");
    let hash = digest(&layout.read(&image)["layers"][0]).replace("sha256:", "");
    let blob = format!("registry/docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]);
    let mut bytes = fs::read(fixture.path(&blob)).unwrap();

    fixture.write(&blob, &bytes[..MIB / 2]);
    assert_fails(&fixture.refuse(registry.source("app:v1")), ErrorCode::BadImage, "it is cut off");
    bytes[MIB / 2] ^= 1;
    fixture.write(&blob, bytes);
    let error = fixture.refuse(registry.source("app:v1"));
    assert!(matches!(error, Error::Digest { .. }), "{error}");
}

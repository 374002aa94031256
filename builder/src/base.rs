//! A stored image as Buildah gets it: its settings, and a placeholder for its one layer.
//!
//! `buildah.sh` mounts the image's disk over the placeholder's files. The placeholder holds the image's
//! id, so Buildah's cache tells one version of the image from another.

use mvm_client::api::{ImageConfig, ImageInfo, Name};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::{Error, Result};

/// Any fixed time would do. With the clock's, the image would be a new one at each build.
const CREATED: &str = "2000-01-01T00:00:00Z";

pub(crate) struct Base {
    pub name: Name,
    /// The digests of `config` and of `layer`, by which Buildah knows the image and its layer.
    pub id: String,
    pub layer_id: String,
    config: Vec<u8>,
    layer: Vec<u8>,
}

impl Base {
    pub fn new(image: ImageInfo) -> Result<Self> {
        let ImageInfo { name, id, config, .. } = image;
        let config =
            config.ok_or_else(|| Error::Invalid(format!("{name} is a raw disk, and no image")))?;
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(0);
        let layer =
            tar.append_data(&mut header, id.to_string(), &[][..]).and_then(|()| tar.into_inner());
        let layer = layer.map_err(Error::system("make a layer"))?;
        let layer_id = sha256(&layer);
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "created": CREATED,
            "config": docker_config(config),
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer_id}")]},
            "history": [{"created": CREATED}],
        });
        let config = config.to_string().into_bytes();
        Ok(Self { name, id: sha256(&config), layer_id, config, layer })
    }

    /// The names and the contents of the files from which Buildah's `dir:` transport reads the image.
    pub fn files(&self) -> [(&str, Vec<u8>); 3] {
        let blob = |kind: &str, bytes: &[u8]| {
            let (kind, digest) = (format!("application/vnd.docker.{kind}"), sha256(bytes));
            json!({"mediaType": kind, "size": bytes.len(), "digest": format!("sha256:{digest}")})
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": blob("container.image.v1+json", &self.config),
            "layers": [blob("image.rootfs.diff.tar.gzip", &self.layer)],
        });
        [
            ("manifest.json", manifest.to_string().into_bytes()),
            (&self.id, self.config.clone()),
            (&self.layer_id, self.layer.clone()),
        ]
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

fn docker_config(config: ImageConfig) -> Value {
    let nanoseconds = |ms: u64| ms.saturating_mul(1_000_000);
    let healthcheck = config.healthcheck.map(|check| {
        json!({
            "Test": Vec::from_iter(["CMD".to_owned()].into_iter().chain(check.command)),
            "Interval": nanoseconds(check.interval_ms),
            "Timeout": nanoseconds(check.timeout_ms),
            "StartPeriod": nanoseconds(check.start_period_ms),
            "StartInterval": nanoseconds(check.start_interval_ms),
            "Retries": check.retries,
        })
    });
    json!({
        "Entrypoint": config.entrypoint,
        "Cmd": config.cmd,
        "Env": config.env,
        "WorkingDir": config.working_dir,
        "User": config.user,
        "StopSignal": config.stop_signal,
        "Volumes": Value::from_iter(config.volumes.into_iter().map(|path| (path, json!({})))),
        "Healthcheck": healthcheck,
    })
}

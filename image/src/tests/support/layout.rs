//! Writes OCI layouts.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub const ALL: [Self; 3] = [Self::None, Self::Gzip, Self::Zstd];

    pub fn apply(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::None => bytes.to_vec(),
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(bytes).unwrap();
                encoder.finish().unwrap()
            }
            Self::Zstd => zstd::encode_all(bytes, 1).unwrap(),
        }
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Gzip => "+gzip",
            Self::Zstd => "+zstd",
        }
    }
}

/// An image's configuration, less its layers.
pub fn config() -> Value {
    json!({"os": "linux", "architecture": "amd64"})
}

/// Makes a descriptor fit for an index. `platform` is `OS/ARCHITECTURE[/VARIANT]`.
pub fn for_platform(mut descriptor: Value, platform: &str) -> Value {
    let fields = ["os", "architecture", "variant"].into_iter().zip(platform.split('/'));
    descriptor["platform"] = fields.collect();
    descriptor
}

/// Its methods return descriptors.
pub struct Layout {
    path: PathBuf,
    tagged: Vec<Value>,
}

impl Layout {
    pub fn new(path: PathBuf) -> Self {
        fs::create_dir_all(path.join("blobs/sha256")).unwrap();
        fs::write(path.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self { path, tagged: Vec::new() }
    }

    pub fn image(&self, layers: &[Vec<u8>], compression: Compression, config: Value) -> Value {
        let blobs = layers.iter().map(|tar| self.layer(&compression.apply(tar), compression));
        self.manifest(blobs.collect(), layers, config)
    }

    pub fn layer(&self, blob: &[u8], compression: Compression) -> Value {
        self.blob(&format!("application/vnd.oci.image.layer.v1.tar{}", compression.suffix()), blob)
    }

    /// An image that claims that `blobs` unpack to `tars`.
    pub fn manifest(&self, blobs: Vec<Value>, tars: &[Vec<u8>], mut config: Value) -> Value {
        let diff_ids: Vec<_> = tars.iter().map(|tar| digest(tar)).collect();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        let config =
            self.blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": blobs});
        self.blob(MANIFEST, manifest.to_string().as_bytes())
    }

    pub fn index(&self, manifests: &[Value]) -> Value {
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
        self.blob(INDEX, index.to_string().as_bytes())
    }

    pub fn tag(&mut self, tag: &str, mut descriptor: Value) {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        self.tagged.push(descriptor);
        let index = json!({"schemaVersion": 2, "manifests": self.tagged});
        fs::write(self.path.join("index.json"), index.to_string()).unwrap();
    }

    pub fn path_of(&self, descriptor: &Value) -> PathBuf {
        self.path.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    /// The document that a descriptor stands for.
    pub fn read(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&fs::read(self.path_of(descriptor)).unwrap()).unwrap()
    }

    fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        let descriptor =
            json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()});
        fs::write(self.path_of(&descriptor), bytes).unwrap();
        descriptor
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
}

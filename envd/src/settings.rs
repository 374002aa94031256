//! What the gateway and the server in a sandbox agree on.

use std::collections::BTreeMap;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// The server's port on the guest's loopback, which is the one that the SDKs ask for.
pub const PORT: u16 = 49983;
/// Where the program is in a guest.
pub const PROGRAM: &str = "/.mvm-envd";
/// The user that the SDKs expect every sandbox to have.
pub const DEFAULT_USER: &str = "user";
pub const TOKEN_HEADER: &str = "x-access-token";
/// For a request about a volume's content: where the volume is mounted, percent-encoded.
pub const VOLUME_HEADER: &str = "mvm-volume-path";
const METADATA: &str = "/run/mvm/metadata";

/// A sandbox's metadata, as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The hash of the token that a request must have. The server runs as root, and any process in the
    /// guest can reach it and read this.
    pub token_sha256: String,
    /// The defaults for commands and files. Without them, they are `DEFAULT_USER` and the user's home.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl Settings {
    pub fn hash(token: &[u8]) -> String {
        hex::encode(digest(&SHA256, token))
    }

    /// A VM that waits in a pool has no metadata, and so takes no token.
    pub(crate) fn read() -> Self {
        let json = std::fs::read(METADATA).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }
}

//! The labels that users put on snapshots and VMs.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

/// A user's notes on a snapshot or a VM: at most 64, with keys of up to 128 bytes and values of up
/// to 1024.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Labels(pub BTreeMap<String, String>);

impl Labels {
    pub const MAX_COUNT: usize = 64;
    pub const MAX_KEY: usize = 128;
    pub const MAX_VALUE: usize = 1024;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if a VM cannot have these labels.
    pub fn check_for_vm(&self) -> Result<(), String> {
        Err(if self.0.len() > Self::MAX_COUNT {
            format!("a VM has at most {} labels", Self::MAX_COUNT)
        } else if self.0.keys().any(|key| !(1..=Self::MAX_KEY).contains(&key.len())) {
            format!("a label's key has 1 to {} bytes", Self::MAX_KEY)
        } else if self.0.keys().any(|key| key.contains('=')) {
            "a label's key cannot hold '=', since no filter could name it".to_owned()
        } else if self.0.values().any(|value| value.len() > Self::MAX_VALUE) {
            format!("a label's value has at most {} bytes", Self::MAX_VALUE)
        } else {
            return Ok(());
        })
    }

    pub(crate) fn deserialize_for_vm<'de, D: Deserializer<'de>>(
        field: D,
    ) -> Result<Self, D::Error> {
        let labels = Self::deserialize(field)?;
        labels.check_for_vm().map(|()| labels).map_err(de::Error::custom)
    }
}

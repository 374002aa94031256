use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A user's notes on a snapshot, within limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    const MAX_COUNT: usize = 64;
    const MAX_KEY: usize = 128;
    const MAX_VALUE: usize = 1024;

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn has_all(&self, wanted: &[(String, String)]) -> bool {
        wanted.iter().all(|(key, value)| self.get(key) == Some(value))
    }

    /// Those of `other` win.
    pub(crate) fn with(mut self, other: Self) -> Result<Self> {
        self.0.extend(other.0);
        self.0.try_into()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = Error;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self> {
        let problem = if labels.len() > Self::MAX_COUNT {
            format!("a snapshot has at most {} labels", Self::MAX_COUNT)
        } else if labels.keys().any(|key| !(1..=Self::MAX_KEY).contains(&key.len())) {
            format!("a label's key has 1 to {} bytes", Self::MAX_KEY)
        } else if labels.values().any(|value| value.len() > Self::MAX_VALUE) {
            format!("a label's value has at most {} bytes", Self::MAX_VALUE)
        } else {
            return Ok(Self(labels));
        };
        Err(Error::Invalid(problem))
    }
}

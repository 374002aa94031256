//! The key-value labels of a snapshot, and which of them a tag has inherited from its original.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// In a stored manifest, this label marks a tag. Its value is a mask in hex, whose bit `n` says
/// that the `n`th of the other labels was inherited. It is never shown.
const INHERITED: &str = "mvm:inherited";

/// A user's labels on a snapshot. Their number and lengths are limited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>", into = "BTreeMap<String, String>")]
pub struct Labels {
    values: BTreeMap<String, String>,
    /// For a tag, the keys that it has only because its original had them. Otherwise `None`.
    inherited: Option<BTreeSet<String>>,
}

impl Labels {
    const MAX_COUNT: usize = mvm_api::Labels::MAX_COUNT;
    const MAX_KEY: usize = mvm_api::Labels::MAX_KEY;
    const MAX_VALUE: usize = mvm_api::Labels::MAX_VALUE;

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub fn has_all(&self, wanted: &[(String, String)]) -> bool {
        wanted.iter().all(|(key, value)| self.get(key) == Some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Like `has_all`, but at least one wanted label must not be inherited. A tag is how a user
    /// keeps a snapshot, so the rule that prunes the original must not remove the tag too.
    pub(crate) fn selects_for_pruning(&self, wanted: &[(String, String)]) -> bool {
        let is_own = |key| self.inherited.as_ref().is_none_or(|keys| !keys.contains(key));
        self.has_all(wanted) && wanted.iter().any(|(key, _)| is_own(key))
    }

    pub(crate) fn is_of_a_tag(&self) -> bool {
        self.inherited.is_some()
    }

    /// The labels of a new tag, which inherits all of these.
    pub(crate) fn inherit(self) -> Self {
        Self { inherited: Some(self.values.keys().cloned().collect()), ..self }
    }

    /// Adds the labels of `other`, which replace those with the same keys and do not count as
    /// inherited.
    pub(crate) fn with(mut self, other: Self) -> Result<Self> {
        if let Some(keys) = &mut self.inherited {
            keys.retain(|key| !other.values.contains_key(key));
        }
        self.values.extend(other.values);
        check(&self.to_stored()).map(|()| self)
    }

    /// The labels as a manifest stores them.
    pub(crate) fn to_stored(&self) -> BTreeMap<String, String> {
        let mut stored = self.values.clone();
        if let Some(inherited) = &self.inherited {
            let keys = self.values.keys().rev();
            let mask =
                keys.fold(0u128, |mask, key| mask << 1 | u128::from(inherited.contains(key)));
            stored.insert(INHERITED.to_owned(), format!("{mask:x}"));
        }
        stored
    }

    pub(crate) fn from_stored(mut values: BTreeMap<String, String>) -> Result<Self> {
        check(&values)?;
        let inherited = values.remove(INHERITED).map(|mask| {
            let mask = u128::from_str_radix(&mask, 16).unwrap_or(u128::MAX);
            let keys = values.keys().enumerate().filter(|(n, _)| mask >> n & 1 == 1);
            keys.map(|(_, key)| key.clone()).collect()
        });
        Ok(Self { values, inherited })
    }
}

fn check(labels: &BTreeMap<String, String>) -> Result<()> {
    let problem = if labels.len() > Labels::MAX_COUNT {
        format!("a snapshot has at most {} labels, and a tag one fewer", Labels::MAX_COUNT)
    } else if labels.keys().any(|key| !(1..=Labels::MAX_KEY).contains(&key.len())) {
        format!("a label's key has 1 to {} bytes", Labels::MAX_KEY)
    } else if labels.values().any(|value| value.len() > Labels::MAX_VALUE) {
        format!("a label's value has at most {} bytes", Labels::MAX_VALUE)
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem))
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = Error;

    fn try_from(values: BTreeMap<String, String>) -> Result<Self> {
        if values.contains_key(INHERITED) {
            return Err(Error::Invalid(format!("the label {INHERITED} is reserved")));
        }
        check(&values).map(|()| Self { values, inherited: None })
    }
}

impl From<Labels> for mvm_api::Labels {
    fn from(labels: Labels) -> Self {
        Self(labels.values)
    }
}

impl From<Labels> for BTreeMap<String, String> {
    fn from(labels: Labels) -> Self {
        labels.values
    }
}

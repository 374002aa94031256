//! A store that the benchmarks point the daemon, or an `mvm` command, at.

use std::path::Path;

use anyhow::{Context, Result};
use mvm_api::{KeySource, StoreUrl};
use mvm_client::StoreOptions;

/// A store's URL and key, and the AWS variables that reach it. These may be secrets, so there is
/// no `Debug`.
pub struct Store {
    pub(super) url: StoreUrl,
    pub(super) key: Option<KeySource>,
    aws_variables: Vec<(String, String)>,
}

impl Store {
    pub fn new(url: &str, aws_variables: &[(String, String)]) -> Self {
        Self { url: StoreUrl(url.to_owned()), key: None, aws_variables: aws_variables.to_vec() }
    }

    pub fn local(folder: &Path) -> Result<Self> {
        Ok(Self::new(folder.to_str().context("TMPDIR is not UTF-8")?, &[]))
    }

    /// Returns the same location with other AWS variables, and no key. A copy reaches its target
    /// with the variables of its source, so a local source needs those of the bucket.
    pub fn with_aws_variables(&self, aws_variables: &[(String, String)]) -> Self {
        Self::new(&self.url.0, aws_variables)
    }

    pub fn with_key(self, key: &str) -> Self {
        Self { key: Some(KeySource(key.to_owned())), ..self }
    }

    /// Returns the environment variables that make an `mvm` command use this store.
    pub fn environment(&self) -> Vec<(String, String)> {
        let mut variables = self.aws_variables.clone();
        variables.push(("MVM_STORE".to_owned(), self.url.0.clone()));
        variables.extend(self.key.as_ref().map(|key| ("MVM_KEY".to_owned(), key.0.clone())));
        variables
    }

    pub(super) fn to_options(&self) -> StoreOptions {
        StoreOptions {
            url: Some(self.url.clone()),
            key: self.key.clone(),
            compression: None,
            environment: self.aws_variables.clone(),
        }
    }
}

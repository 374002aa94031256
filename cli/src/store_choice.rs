//! The store that the user has chosen with flags or environment variables.

use anyhow::Result;
use mvm_client::StoreOptions;
use mvm_daemon::{Config, Home};
use mvm_store::{AwsEnv, KeySource, Store, StoreConfig, StoreUrl, Stores};

/// The values of `--store`, `--key` and `--no-compression`, or of their variables. `config.toml`
/// supplies each value that is `None`.
#[derive(Default)]
pub struct StoreChoice {
    pub url: Option<StoreUrl>,
    pub key: Option<KeySource>,
    pub compression: Option<bool>,
}

impl StoreChoice {
    /// Returns the choice as it is sent to the daemon, with this process's AWS variables.
    pub fn to_options(&self) -> StoreOptions {
        StoreOptions {
            url: self.url.as_ref().map(Into::into),
            key: self.key.as_ref().map(to_api_key),
            compression: self.compression,
            environment: aws_variables(),
        }
    }

    /// Opens the store in this process, for a command that works without the daemon.
    pub async fn open(self, home: &Home, config: &Config) -> Result<Store> {
        let url = self.url.unwrap_or(config.store.clone());
        let key = self.key.unwrap_or(config.key.clone());
        let compress = self.compression.unwrap_or(config.compression);
        let stores = Stores::new(home.chunk_cache()).remembering_in(home.known_stores());
        stores.tune(&config.host.limits.tuning);
        Ok(stores
            .open(&StoreConfig { compress, ..StoreConfig::new(url, AwsEnv::current(), key) })
            .await?)
    }
}

/// Returns the variables of this process that say how to reach S3 and KMS.
pub fn aws_variables() -> Vec<(String, String)> {
    AwsEnv::current().iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Converts a parsed key, whose path is absolute by now, to the API's text form.
pub fn to_api_key(key: &KeySource) -> mvm_api::KeySource {
    mvm_api::KeySource(key.to_string())
}

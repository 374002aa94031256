//! The `Mvm-Store` header, which tells the daemon which store a call is about.

use mvm_api::{KeySource, StoreUrl};

/// A store, and the credentials for it. The daemon's configuration supplies what is left out.
// The environment may hold secrets, so there is no `Debug`.
#[derive(Clone, Default)]
pub struct StoreOptions {
    pub url: Option<StoreUrl>,
    pub key: Option<KeySource>,
    pub compression: Option<bool>,
    /// The `AWS_*` variables, `HOME` and the proxy variables with which to reach S3 and KMS. The
    /// daemon never uses its own, and refuses any other variable.
    pub environment: Vec<(String, String)>,
}

impl StoreOptions {
    /// Returns the header's form-encoded value.
    pub(crate) fn to_header(&self) -> String {
        let mut header = form_urlencoded::Serializer::new(String::new());
        header.extend_pairs(self.url.as_ref().map(|url| ("url", &url.0)));
        header.extend_pairs(self.key.as_ref().map(|key| ("key", &key.0)));
        header.extend_pairs(self.compression.map(|on| ("compression", on.to_string())));
        header.extend_pairs(&self.environment).finish()
    }
}

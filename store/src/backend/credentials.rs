//! The SDK's chain of credential providers, with checks on what it gives.

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};

use super::settings::fits_header;

#[derive(Debug)]
pub(super) struct Checked {
    chain: SharedCredentialsProvider,
}

impl Checked {
    pub fn new(chain: SharedCredentialsProvider) -> Self {
        Self { chain }
    }

    async fn load(&self) -> provider::Result {
        let keys = self.chain.provide_credentials().await?;
        // The signer panics on these, and a process or an endpoint may give anything.
        if !fits_header(keys.access_key_id()) || !keys.session_token().is_none_or(fits_header) {
            let cause = "the credentials hold a line break or another control character";
            return Err(CredentialsError::invalid_configuration(cause));
        }
        Ok(keys)
    }
}

impl ProvideCredentials for Checked {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.load())
    }

    fn fallback_on_interrupt(&self) -> Option<Credentials> {
        self.chain.fallback_on_interrupt()
    }
}

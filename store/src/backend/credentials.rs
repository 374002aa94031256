//! A wrapper of the SDK's chain of credential providers, which validates the credentials and makes
//! the chain's errors readable.

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};
use parking_lot::Mutex;

use super::aws_files::profile_files;
use super::root_cause;
use super::settings::fits_header;
use crate::AwsEnv;

/// The SDK's provider chain, with those checks.
#[derive(Debug)]
pub(super) struct CheckedProvider {
    chain: SharedCredentialsProvider,
    /// The caller's profile and where it is looked for, for messages.
    profile: String,
    last_failure: Mutex<Option<String>>,
}

impl CheckedProvider {
    pub fn new(chain: SharedCredentialsProvider, aws: &AwsEnv) -> Self {
        let (profile, [keys, config]) =
            (aws.get("AWS_PROFILE").unwrap_or("default"), profile_files(aws));
        let profile =
            format!("the profile {profile:?} in {} or {}", keys.display(), config.display());
        Self { chain, profile, last_failure: Mutex::default() }
    }

    /// Rewrites an error of the chain so that it names the profile and its files.
    ///
    /// The SDK gives a broken profile no kind that tells it from other errors, so its messages are
    /// matched here. If they change, only the wording of our message suffers.
    fn explain(&self, error: CredentialsError) -> CredentialsError {
        let (profile, cause, mut last) =
            (&self.profile, root_cause(&error), self.last_failure.lock());
        let error = if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
            CredentialsError::not_loaded(format!(
                "there are no credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, nor for {profile}"
            ))
        } else if let Some(why) = cause.strip_prefix("ProfileFile provider could not be built: ") {
            CredentialsError::invalid_configuration(format!("cannot use {profile}: {why}"))
        } else if let Some(last) = &*last
            && cause.ends_with("error already taken")
        {
            // The SDK says only once what is wrong with a profile, so repeat the earlier message.
            CredentialsError::invalid_configuration(last.clone())
        } else {
            error
        };
        *last = Some(root_cause(&error));
        error
    }

    async fn load(&self) -> provider::Result {
        let keys = self.chain.provide_credentials().await.map_err(|error| self.explain(error))?;
        // The signer panics on control characters, and a process or an endpoint may return
        // anything.
        if !fits_header(keys.access_key_id()) || !keys.session_token().is_none_or(fits_header) {
            let cause = "the credentials hold a line break or another control character";
            return Err(CredentialsError::invalid_configuration(cause));
        }
        Ok(keys)
    }
}

impl ProvideCredentials for CheckedProvider {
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

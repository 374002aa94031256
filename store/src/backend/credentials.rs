//! The SDK's chain of credential providers, with checks on what it gives and plain errors.

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};
use parking_lot::Mutex;

use super::files::profile_files;
use super::root_cause;
use super::settings::fits_header;
use crate::AwsEnv;

#[derive(Debug)]
pub(super) struct Checked {
    chain: SharedCredentialsProvider,
    /// The caller's profile and where it is looked for, for messages.
    profile: String,
    last_failure: Mutex<Option<String>>,
}

impl Checked {
    pub fn new(chain: SharedCredentialsProvider, aws: &AwsEnv) -> Self {
        let (profile, [keys, config]) =
            (aws.get("AWS_PROFILE").unwrap_or("default"), profile_files(aws));
        let profile =
            format!("the profile {profile:?} in {} or {}", keys.display(), config.display());
        Self { chain, profile, last_failure: Mutex::default() }
    }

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
            // The SDK says only once what is wrong with a profile.
            CredentialsError::invalid_configuration(last.clone())
        } else {
            error
        };
        *last = Some(root_cause(&error));
        error
    }

    async fn load(&self) -> provider::Result {
        let keys = self.chain.provide_credentials().await.map_err(|error| self.explain(error))?;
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

//! A tenant's key that stays in AWS KMS. KMS generates and unwraps each manifest's data key.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_kms::Client;
use aws_sdk_kms::config::Region;
use aws_sdk_kms::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kms::primitives::Blob;
use aws_sdk_kms::types::DataKeySpec;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Envelope, Secret, Unwrapped};
use crate::backend::{Throttling, is_about_credentials, root_cause, sdk_config, status};
use crate::{AwsEnv, Error, Result};

/// The encryption context. KMS binds each data key to this pair, and a key policy can require it.
const CONTEXT: (&str, &str) = ("purpose", "mvm manifest");
/// How long an unwrapped data key is cached, so that restores of one snapshot by one caller share a
/// request. Revoking a key takes this long to have an effect.
const CACHE_TIME: Duration = Duration::from_secs(300);
/// Separates the key's ARN, in an envelope, from the alias by which the writer named the key.
const ALIAS_SEPARATOR: char = '#';

/// What identifies a request to unwrap: the caller's environment, the caller's key, the envelope's
/// key and the wrapped data key.
type UnwrapRequest = (AwsEnv, String, String, Vec<u8>);
/// An unwrapped data key, and when KMS returned it. It is locked while KMS is asked, so that
/// concurrent callers wait for that one reply.
type CachedDataKey = Arc<tokio::sync::Mutex<Option<(Instant, Secret)>>>;

/// The data keys that KMS has recently unwrapped for this process.
#[derive(Default)]
pub(crate) struct DataKeyCache(Mutex<HashMap<UnwrapRequest, CachedDataKey>>);

impl DataKeyCache {
    /// Returns the entry for a request, which may be empty, and drops the expired entries.
    fn entry(&self, request: UnwrapRequest) -> CachedDataKey {
        let mut entries = self.0.lock();
        entries.retain(|_, cached| {
            Arc::strong_count(cached) > 1 || cached.try_lock().is_ok_and(|it| fresh(*it).is_some())
        });
        entries.entry(request).or_default().clone()
    }
}

fn fresh(cached: Option<(Instant, Secret)>) -> Option<Secret> {
    cached.filter(|(since, _)| since.elapsed() < CACHE_TIME).map(|(_, secret)| secret)
}

/// Splits an envelope's key into the ARN and the alias, if the writer used one.
pub(super) fn split_alias(key: &str) -> (&str, Option<&str>) {
    key.split_once(ALIAS_SEPARATOR).map_or((key, None), |(arn, alias)| (arn, Some(alias)))
}

/// One caller's access to its KMS key.
pub(crate) struct Kms {
    key: String,
    aws: AwsEnv,
    throttling: Arc<Throttling>,
    client: OnceCell<Client>,
}

impl Kms {
    pub fn new(key: String, aws: AwsEnv, throttling: Arc<Throttling>) -> Self {
        Self { key, aws, throttling, client: OnceCell::new() }
    }

    pub async fn new_data_key(&self) -> Result<(Secret, Envelope)> {
        let request = self.client().await?.generate_data_key().key_id(&self.key);
        let request =
            request.key_spec(DataKeySpec::Aes256).encryption_context(CONTEXT.0, CONTEXT.1);
        let send =
            || async { Box::pin(request.clone().send()).await.map_err(|it| self.error(&it)) };
        let reply = self.throttling.retry_while_throttled(send).await?;
        let (secret, mut arn) = (self.secret(reply.plaintext)?, reply.key_id.unwrap_or_default());
        if let Some((_, alias)) = self.alias() {
            arn = format!("{arn}{ALIAS_SEPARATOR}{alias}");
        }
        let wrapped =
            reply.ciphertext_blob.ok_or_else(|| self.failure("KMS gave no wrapped key"))?;
        Ok((secret, Envelope::Kms { arn, wrapped: wrapped.into_inner() }))
    }

    /// Unwraps a data key. Each request names the caller's own key, so KMS unwraps nothing that
    /// another tenant's key has wrapped.
    pub async fn unwrap(
        &self,
        arn: &str,
        wrapped: &[u8],
        cache: &DataKeyCache,
    ) -> Result<Unwrapped> {
        let cached = cache.entry((self.aws.clone(), self.key.clone(), arn.into(), wrapped.into()));
        let request_key = || async {
            let mut cached = cached.lock().await;
            if let Some(secret) = fresh(*cached) {
                return Ok(Unwrapped::Key(secret));
            }
            let unwrapped = match (self.decrypt(&self.key, wrapped).await?, self.former_key(arn)) {
                (Unwrapped::Foreign, Some(former)) => self.decrypt(&former, wrapped).await?,
                (unwrapped, _) => unwrapped,
            };
            if let Unwrapped::Key(secret) = unwrapped {
                *cached = Some((Instant::now(), secret));
            }
            Ok(unwrapped)
        };
        self.throttling.retry_while_throttled(request_key).await
    }

    /// If the caller named its key by an alias, returns the start of the alias's ARN, which may be
    /// empty, and `alias/NAME`.
    fn alias(&self) -> Option<(&str, &str)> {
        self.key.find("alias/").map(|start| self.key.split_at(start))
    }

    /// If the envelope was wrapped through the caller's alias, returns the key that the alias
    /// pointed to at that time. The alias may have been moved to a new key since.
    ///
    /// The manifest's authentication covers the envelope, so another tenant's manifest that is
    /// changed to claim this alias fails to open. An alias only ever points into its own account
    /// and region, so only the key's id is taken from the envelope.
    fn former_key(&self, envelope_key: &str) -> Option<String> {
        let ((account, own_alias), (arn, alias)) = (self.alias()?, split_alias(envelope_key));
        let (_, id) = arn.rsplit_once(":key/").filter(|_| alias == Some(own_alias))?;
        let is_id = !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_id.then(|| if account.is_empty() { id.to_owned() } else { format!("{account}key/{id}") })
    }

    async fn decrypt(&self, key: &str, wrapped: &[u8]) -> Result<Unwrapped> {
        let request = self.client().await?.decrypt().key_id(key);
        let request = request.ciphertext_blob(Blob::new(wrapped));
        match Box::pin(request.encryption_context(CONTEXT.0, CONTEXT.1).send()).await {
            Ok(reply) => self.secret(reply.plaintext).map(Unwrapped::Key),
            Err(error) => match error.code() {
                Some("IncorrectKeyException") => Ok(Unwrapped::Foreign),
                // An alias of the same name in another account wrapped it.
                Some("NotFoundException") if key != self.key => Ok(Unwrapped::Foreign),
                Some("InvalidCiphertextException") => Ok(Unwrapped::Forged),
                _ => Err(self.error(&error)),
            },
        }
    }

    async fn client(&self) -> Result<&Client> {
        let connect = || async {
            let mut config = aws_sdk_kms::config::Builder::from(&sdk_config(&self.aws).await?);
            if let Some(region) = self.key.strip_prefix("arn:").and_then(|it| it.split(':').nth(2))
            {
                config = config.region(Region::new(region.to_owned()));
            }
            Ok(Client::from_conf(config.build()))
        };
        self.client.get_or_try_init(connect).await
    }

    fn secret(&self, blob: Option<Blob>) -> Result<Secret> {
        let bytes = blob.and_then(|blob| blob.into_inner().try_into().ok());
        bytes.map(Secret::from_bytes).ok_or_else(|| self.failure("KMS gave no key of 256 bits"))
    }

    /// Classifies an error from KMS. Only a refusal is the key's fault: KMS may also be throttling,
    /// failing or out of reach.
    fn error<E: ProvideErrorMetadata + StdError + 'static>(&self, error: &SdkError<E>) -> Error {
        let cause = match (error.code(), error.message()) {
            (Some(code), message) => format!("{} ({code})", message.unwrap_or("KMS refused")),
            (None, _) => status(error).map_or_else(|| root_cause(error), |it| format!("HTTP {it}")),
        };
        let (action, object) = ("use the key", format!("kms:{}", self.key));
        let cause = cause.replace(char::is_control, " ");
        match (error.code(), status(error)) {
            (Some("ThrottlingException"), _) | (_, Some(429 | 503)) => {
                Error::Throttled { action, object, cause }
            }
            (_, Some(500..)) => Error::Unavailable { action, object, cause },
            (_, None) if !is_about_credentials(error) => {
                Error::Unavailable { action, object, cause }
            }
            _ => self.failure(&cause),
        }
    }

    fn failure(&self, cause: &str) -> Error {
        Error::Key { key: format!("kms:{}", self.key), cause: cause.to_owned() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_alias_that_wrapped_an_envelope_leads_to_a_former_key_and_in_its_own_account() {
        let former = |own: &str, envelope: &str| {
            Kms::new(own.to_owned(), AwsEnv::default(), Arc::default()).former_key(envelope)
        };
        let envelope = "arn:aws:kms:r:2:key/old#alias/a";
        assert_eq!(former("alias/a", envelope).unwrap(), "old");
        assert_eq!(former("arn:aws:kms:r:1:alias/a", envelope).unwrap(), "arn:aws:kms:r:1:key/old");
        for own in ["alias/b", "alias/aa", "new", "arn:aws:kms:r:2:key/new"] {
            assert_eq!(former(own, envelope), None);
        }
        for envelope in ["arn:aws:kms:r:2:key/old", "x:key/alias/b#alias/a", "x:key/#alias/a"] {
            assert_eq!(former("alias/a", envelope), None);
        }
    }
}

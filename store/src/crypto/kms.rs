//! A tenant's key that stays in AWS KMS.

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

/// KMS binds each data key to this pair, and a key policy can require it.
const CONTEXT: (&str, &str) = ("purpose", "mvm manifest");
/// For so long, restores of one snapshot by one caller share a request. A revocation takes as long.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);
/// In an envelope, it parts the key's ARN from the alias that the writer named the key by.
const ALIAS_SEPARATOR: char = '#';

/// A caller, its key, and an envelope's key and wrapped data key.
type Question = (AwsEnv, String, String, Vec<u8>);
/// It is locked while KMS is asked, so that the others in a burst wait for that answer.
type Answer = Arc<tokio::sync::Mutex<Option<(Instant, Secret)>>>;

#[derive(Default)]
pub(crate) struct DataKeys(Mutex<HashMap<Question, Answer>>);

impl DataKeys {
    fn answer(&self, question: Question) -> Answer {
        let mut answers = self.0.lock();
        answers.retain(|_, answer| {
            Arc::strong_count(answer) > 1 || answer.try_lock().is_ok_and(|it| fresh(*it).is_some())
        });
        answers.entry(question).or_default().clone()
    }
}

fn fresh(answer: Option<(Instant, Secret)>) -> Option<Secret> {
    answer.filter(|(since, _)| since.elapsed() < REMEMBERED_FOR).map(|(_, secret)| secret)
}

/// Splits an envelope's key into the ARN and the alias, if the writer used one.
pub(super) fn split_alias(key: &str) -> (&str, Option<&str>) {
    key.split_once(ALIAS_SEPARATOR).map_or((key, None), |(arn, alias)| (arn, Some(alias)))
}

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
        let reply = self.throttling.outlast(send).await?;
        let (secret, mut arn) = (self.secret(reply.plaintext)?, reply.key_id.unwrap_or_default());
        if let Some((_, alias)) = self.alias() {
            arn = format!("{arn}{ALIAS_SEPARATOR}{alias}");
        }
        let wrapped =
            reply.ciphertext_blob.ok_or_else(|| self.failure("KMS gave no wrapped key"))?;
        Ok((secret, Envelope::Kms { arn, wrapped: wrapped.into_inner() }))
    }

    /// Each request names a key of the caller's, so KMS opens nothing that another has wrapped.
    pub async fn unwrap(&self, arn: &str, wrapped: &[u8], known: &DataKeys) -> Result<Unwrapped> {
        let answer = known.answer((self.aws.clone(), self.key.clone(), arn.into(), wrapped.into()));
        let ask = || async {
            let mut answer = answer.lock().await;
            if let Some(secret) = fresh(*answer) {
                return Ok(Unwrapped::Key(secret));
            }
            let unwrapped = match (self.decrypt(&self.key, wrapped).await?, self.former_key(arn)) {
                (Unwrapped::Foreign, Some(former)) => self.decrypt(&former, wrapped).await?,
                (unwrapped, _) => unwrapped,
            };
            if let Unwrapped::Key(secret) = unwrapped {
                *answer = Some((Instant::now(), secret));
            }
            Ok(unwrapped)
        };
        self.throttling.outlast(ask).await
    }

    /// If the caller named an alias: the start of its ARN, which may be empty, and `alias/NAME`.
    fn alias(&self) -> Option<(&str, &str)> {
        self.key.find("alias/").map(|start| self.key.split_at(start))
    }

    /// The key that the caller's alias pointed to when it wrapped an envelope, if it did.
    ///
    /// The manifest's seal covers the envelope, so another tenant's manifest that is changed to claim
    /// this alias fails authentication. An alias only ever points into its own account and region,
    /// so the envelope is believed for the key's id alone.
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
        bytes.map(Secret).ok_or_else(|| self.failure("KMS gave no key of 256 bits"))
    }

    /// Only a refusal is the key's fault. KMS may also be busy, failing or out of reach.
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

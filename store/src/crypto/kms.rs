//! A tenant's key that stays in AWS KMS.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::time::{Duration, Instant};

use aws_sdk_kms::Client;
use aws_sdk_kms::config::Region;
use aws_sdk_kms::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kms::primitives::Blob;
use aws_sdk_kms::types::DataKeySpec;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Envelope, Secret, Unwrapped};
use crate::backend::{root_cause, sdk_config};
use crate::{AwsEnv, Error, Result};

/// KMS binds each data key to this pair, and a key policy can require it.
const CONTEXT: (&str, &str) = ("purpose", "mvm manifest");
/// For so long, restores of one snapshot by one caller share a request. A revocation takes as long.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);

/// A caller, its key and a wrapped data key.
type Question = (AwsEnv, String, Vec<u8>);

#[derive(Default)]
pub(crate) struct DataKeys(Mutex<HashMap<Question, (Instant, Secret)>>);

pub(crate) struct Kms {
    key: String,
    aws: AwsEnv,
    client: OnceCell<Client>,
}

impl Kms {
    pub fn new(key: String, aws: AwsEnv) -> Self {
        Self { key, aws, client: OnceCell::new() }
    }

    pub async fn new_data_key(&self) -> Result<(Secret, Envelope)> {
        let request = self.client().await?.generate_data_key().key_id(&self.key);
        let request =
            request.key_spec(DataKeySpec::Aes256).encryption_context(CONTEXT.0, CONTEXT.1);
        let reply = request.send().await.map_err(|error| self.refusal(&error))?;
        let (secret, arn) = (self.secret(reply.plaintext)?, reply.key_id.unwrap_or_default());
        let wrapped =
            reply.ciphertext_blob.ok_or_else(|| self.failure("KMS gave no wrapped key"))?;
        Ok((secret, Envelope::Kms { arn, wrapped: wrapped.into_inner() }))
    }

    /// The request names the caller's key, so KMS opens nothing that another has wrapped.
    pub async fn unwrap(&self, wrapped: &[u8], known: &DataKeys) -> Result<Unwrapped> {
        let question = (self.aws.clone(), self.key.clone(), wrapped.to_vec());
        known.0.lock().retain(|_, (since, _)| since.elapsed() < REMEMBERED_FOR);
        if let Some(&(_, secret)) = known.0.lock().get(&question) {
            return Ok(Unwrapped::Key(secret));
        }
        let request = self.client().await?.decrypt().key_id(&self.key);
        let request = request.ciphertext_blob(Blob::new(wrapped));
        let secret = match request.encryption_context(CONTEXT.0, CONTEXT.1).send().await {
            Ok(reply) => self.secret(reply.plaintext)?,
            Err(error) => match error.code() {
                Some("IncorrectKeyException") => return Ok(Unwrapped::Foreign),
                Some("InvalidCiphertextException") => return Ok(Unwrapped::Forged),
                _ => return Err(self.refusal(&error)),
            },
        };
        known.0.lock().insert(question, (Instant::now(), secret));
        Ok(Unwrapped::Key(secret))
    }

    async fn client(&self) -> Result<&Client> {
        let connect = async || {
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

    fn refusal<E: ProvideErrorMetadata + StdError + 'static>(&self, error: &SdkError<E>) -> Error {
        self.failure(&match (error.code(), error.message()) {
            (Some(code), message) => format!("{} ({code})", message.unwrap_or("KMS refused")),
            (None, _) => root_cause(error),
        })
    }

    fn failure(&self, cause: &str) -> Error {
        Error::Key { key: format!("kms:{}", self.key), cause: cause.replace(char::is_control, " ") }
    }
}

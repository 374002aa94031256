//! Objects under a prefix of an S3 bucket.

use std::error::Error as StdError;
use std::iter;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_s3::Client;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use bytes::{Bytes, BytesMut};
use tokio::time::{sleep, timeout};

use super::{Backend, Entry, aws};
use crate::{AwsEnv, Error, Result};

/// For the failures that the SDK does not retry by itself.
const ATTEMPTS: u32 = 3;
/// How long a read waits for its headers, and then for each piece of its body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct S3 {
    client: Client,
    endpoint: Option<String>,
    bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

impl S3 {
    pub async fn connect(bucket: &str, prefix: &str, env: &AwsEnv) -> Result<Self> {
        let (client, endpoint) = aws::client(env).await?;
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { client, endpoint, bucket: bucket.to_owned(), prefix })
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn url(&self, key: &str) -> String {
        format!("s3://{}/{}", self.bucket, self.full_key(key))
    }

    fn put(&self, key: &str, bytes: Bytes) -> PutObjectFluentBuilder {
        self.client.put_object().bucket(&self.bucket).key(self.full_key(key)).body(bytes.into())
    }

    fn unavailable(&self, action: &'static str, key: &str, cause: &str) -> Error {
        let server = self.endpoint.as_deref().unwrap_or("Amazon S3");
        Error::Unavailable { action, object: self.url(key), cause: format!("{server}: {cause}") }
    }

    fn error<E>(&self, action: &'static str, key: &str, error: &SdkError<E>) -> Error
    where
        E: ProvideErrorMetadata + StdError + 'static,
    {
        let object = self.url(key);
        let cause = match (error.code(), error.message()) {
            (Some(code), Some(message)) => format!("{} ({code})", message.trim_end_matches('.')),
            _ => status(error).map_or_else(|| root_cause(error), |code| format!("HTTP {code}")),
        };
        match (error.code(), status(error)) {
            (Some("NoSuchBucket"), _) => Error::NoBucket { bucket: self.bucket.clone() },
            (Some("NoSuchKey"), _) => Error::Missing { object },
            (Some("ExpiredToken" | "InvalidToken" | "AuthorizationHeaderMalformed"), _)
            | (_, Some(301 | 401 | 403)) => Error::Refused { object, cause },
            (None, None) if chain(error).any(|link| link.to_string().contains("credential")) => {
                Error::Refused { object, cause }
            }
            _ => self.unavailable(action, key, &cause),
        }
    }
}

#[async_trait]
impl Backend for S3 {
    fn identity(&self) -> String {
        let endpoint = self.endpoint.as_deref().unwrap_or_default();
        format!("{} {}", endpoint.trim_end_matches('/'), self.url(""))
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let mut cause = String::new();
        // The SDK retries a request up to its headers. A body that dies is asked for again here.
        for _ in 0..ATTEMPTS {
            let request = self.client.get_object().bucket(&self.bucket).key(self.full_key(key));
            let request = request.range(format!("bytes={}-{}", range.start, range.end - 1));
            match timeout(SILENCE_TIMEOUT, request.send()).await {
                Ok(Ok(reply)) => match body(reply, range.end - range.start).await {
                    Ok(bytes) => return Ok(bytes),
                    Err(failure) => cause = failure,
                },
                Ok(Err(error)) if status(&error) == Some(416) => return Ok(Bytes::new()),
                Ok(Err(error)) => return Err(self.error("read", key, &error)),
                Err(_) => return Err(self.unavailable("read", key, "no reply in time")),
            }
        }
        Err(self.unavailable("read", key, &cause))
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.put(key, bytes).send().await.map(drop).map_err(|e| self.error("write", key, &e))
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let mut attempt = 1;
        loop {
            let Err(error) = self.put(key, bytes.clone()).if_none_match("*").send().await else {
                return Ok(true);
            };
            match status(&error) {
                // If a reply was lost, the SDK's retry is refused on account of our own write.
                Some(412) => return Ok(self.read(key, 0..bytes.len() as u64 + 1).await? == bytes),
                Some(409) if attempt < ATTEMPTS => sleep(Duration::from_millis(50) * attempt).await,
                _ => return Err(self.error("write", key, &error)),
            }
            attempt += 1;
        }
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let root = self.full_key(&format!("{folder}/"));
        let request = self.client.list_objects_v2().bucket(&self.bucket);
        let mut pages = request.prefix(format!("{root}{prefix}")).into_paginator().send();
        let mut entries = Vec::new();
        while let Some(page) = pages.next().await {
            let page = page.map_err(|error| self.error("list", folder, &error))?;
            entries.extend(page.contents().iter().filter_map(|object| {
                let file = object.key()?.strip_prefix(&root)?.to_owned();
                Some(Entry { file, size: object.size()?.try_into().ok()? })
            }));
        }
        Ok(entries)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request = self.client.delete_object().bucket(&self.bucket).key(self.full_key(key));
        request.send().await.map(drop).map_err(|error| self.error("delete", key, &error))
    }
}

async fn body(mut reply: GetObjectOutput, limit: u64) -> Result<Bytes, String> {
    let mut bytes = BytesMut::new();
    loop {
        match timeout(SILENCE_TIMEOUT, reply.body.try_next()).await {
            Ok(Ok(Some(piece))) if (bytes.len() + piece.len()) as u64 > limit => {
                return Err("the reply is longer than the range that was asked for".to_owned());
            }
            Ok(Ok(Some(piece))) => bytes.extend_from_slice(&piece),
            Ok(Ok(None)) => return Ok(bytes.freeze()),
            Ok(Err(error)) => return Err(root_cause(&error)),
            Err(_) => return Err("the reply stalled".to_owned()),
        }
    }
}

fn status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&link| link.source())
}

/// The SDK's outer messages say little ("dispatch failure"), and its innermost says what happened.
fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error).to_string();
    cause.lines().next().unwrap_or_default().to_owned()
}

//! Objects under a prefix of an S3 bucket.

use std::error::Error as StdError;
use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use aws_sdk_s3::Client;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::files::Stamp;
use super::{Backend, Entry, aws};
use crate::{AwsEnv, Error, Result};

/// For the failures that the SDK does not retry by itself.
const ATTEMPTS: u32 = 3;
/// How long a read waits for its headers, and then for each piece of its body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);

/// How often refusals make a new client though no file changed. A `credential_process` or a
/// container endpoint may have new keys all the same.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Outlives its clients: one that fails is replaced if newer settings may cure that.
pub(crate) struct S3 {
    env: AwsEnv,
    current: Mutex<Arc<Connection>>,
    /// Lets requests that fail together share one new client.
    renewing: tokio::sync::Mutex<()>,
}

impl S3 {
    pub async fn connect(bucket: &str, prefix: &str, env: &AwsEnv) -> Result<Self> {
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let current = Mutex::new(Arc::new(Connection::new(bucket.to_owned(), prefix, env).await?));
        Ok(Self { env: env.clone(), current, renewing: tokio::sync::Mutex::default() })
    }

    /// Whether the caller's AWS files are as they were when the client was built.
    pub async fn is_current(&self) -> Result<bool> {
        let now = Stamp::take(&self.env).await?;
        Ok(self.connection().stamp.holds(&now))
    }

    fn connection(&self) -> Arc<Connection> {
        self.current.lock().clone()
    }

    /// Runs `request`, and once more if its failure leads to a new client.
    async fn attempt<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let used = self.connection();
        match request(used.clone()).await {
            Err(error @ (Error::Refused { .. } | Error::Unavailable { .. })) => {
                match self.renew(&used, matches!(error, Error::Refused { .. })).await {
                    Ok(Some(renewed)) => request(renewed).await,
                    Ok(None) => Err(error),
                    Err(cause) => {
                        tracing::warn!("cannot reload the settings for {}: {cause}", used.url(""));
                        Err(error)
                    }
                }
            }
            other => other,
        }
    }

    async fn renew(
        &self,
        failed: &Arc<Connection>,
        refused: bool,
    ) -> Result<Option<Arc<Connection>>> {
        let _turn = self.renewing.lock().await;
        let current = self.connection();
        if !Arc::ptr_eq(&current, failed) {
            return Ok(Some(current));
        }
        let is_due = refused && failed.made.elapsed() >= RENEWAL_INTERVAL;
        if !is_due && self.is_current().await? {
            return Ok(None);
        }
        let new = Connection::new(failed.bucket.clone(), failed.prefix.clone(), &self.env).await?;
        if new.identity() != failed.identity() {
            return Err(Error::Invalid("they now lead to another server".to_owned()));
        }
        let new = Arc::new(new);
        *self.current.lock() = new.clone();
        Ok(Some(new))
    }
}

#[async_trait]
impl Backend for S3 {
    fn identity(&self) -> String {
        self.connection().identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let range = &range;
        self.attempt(|it| async move { it.read(key, range.clone()).await }).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        let bytes = &bytes;
        self.attempt(|it| async move { it.write(key, bytes.clone()).await }).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let bytes = &bytes;
        self.attempt(|it| async move { it.create(key, bytes.clone()).await }).await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        self.attempt(|it| async move { it.list(folder, prefix).await }).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.attempt(|it| async move { it.delete(key).await }).await
    }
}

/// A client, with the settings that held when it was made.
struct Connection {
    made: Instant,
    stamp: Stamp,
    client: Client,
    endpoint: Option<String>,
    bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

impl Connection {
    async fn new(bucket: String, prefix: String, env: &AwsEnv) -> Result<Self> {
        let stamp = Stamp::take(env).await?;
        let (client, endpoint) = aws::client(env).await?;
        Ok(Self { made: Instant::now(), stamp, client, endpoint, bucket, prefix })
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
impl Backend for Connection {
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
pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error).to_string();
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}

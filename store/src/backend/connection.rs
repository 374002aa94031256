//! Single requests to S3, each with a deadline, and the translation of the SDK's errors into ours.
//! Retries are the job of `s3`.

use std::error::Error as StdError;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{io, iter};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::Client;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use bytes::{Bytes, BytesMut};
use tokio::time::timeout;

use super::aws_files::FilesStamp;
use super::{Entry, aws};
use crate::{AwsEnv, Error, Result, pack};

/// How long a request waits for its reply's headers, and then for each piece of its body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// The slowest upload that is waited for, in bytes a second. An upload's deadline grows with its
/// size.
const SLOWEST_UPLOAD: usize = 128 << 10;

/// An S3 client for one bucket and prefix, with the settings from which it was built.
pub(super) struct Connection {
    pub built_at: Instant,
    /// The state of the caller's AWS files when the client was built.
    pub aws_files_stamp: FilesStamp,
    /// How many attempts at a request the caller's settings allow.
    pub attempts: u32,
    pub bucket: String,
    /// The prefix of all keys. It is empty, or ends in a slash.
    pub prefix: String,
    /// The bucket's region, if the server has said that the caller's is wrong.
    pub redirected_to: Option<String>,
    client: Client,
    endpoint: Option<String>,
}

impl Connection {
    pub async fn new(
        bucket: String,
        prefix: String,
        env: &AwsEnv,
        redirected_to: Option<String>,
    ) -> Result<Self> {
        let aws_files_stamp = FilesStamp::take(env).await?;
        let (client, endpoint, attempts) = aws::client(env, redirected_to.clone()).await?;
        Ok(Self {
            built_at: Instant::now(),
            aws_files_stamp,
            attempts,
            bucket,
            prefix,
            redirected_to,
            client,
            endpoint,
        })
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{}", self.bucket, self.full_key(key))
    }

    fn put(&self, key: &str, bytes: Bytes) -> PutObjectFluentBuilder {
        self.client.put_object().bucket(&self.bucket).key(self.full_key(key)).body(bytes.into())
    }

    pub fn unavailable(&self, action: &'static str, key: &str, cause: &str) -> Error {
        Error::Unavailable { action, object: self.url(key), cause: self.with_endpoint(cause) }
    }

    fn with_endpoint(&self, cause: &str) -> String {
        format!("{}: {cause}", self.endpoint.as_deref().unwrap_or("Amazon S3"))
    }

    /// The bucket's region, if the reply names one other than the request's.
    fn other_region<E>(&self, error: &SdkError<E>) -> Option<String> {
        let named = error.raw_response()?.headers().get("x-amz-bucket-region")?;
        // The name becomes part of a host name, so it is checked.
        let is_region =
            !named.is_empty() && named.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let is_own = self.client.config().region().is_some_and(|own| own.as_ref() == named);
        (is_region && !is_own).then(|| named.to_owned())
    }

    /// Classifies an SDK error by its code and HTTP status.
    fn error<E>(&self, action: &'static str, key: &str, error: &SdkError<E>) -> Error
    where
        E: ProvideErrorMetadata + StdError + 'static,
    {
        let object = self.url(key);
        let cause = match (error.code(), error.message()) {
            (Some(code), Some(message)) => format!("{} ({code})", message.trim_end_matches('.')),
            _ => status(error).map_or_else(|| root_cause(error), |code| format!("HTTP {code}")),
        };
        let region = self.other_region(error);
        match (error.code(), status(error)) {
            (_, Some(status @ (301 | 307 | 400))) if status == 301 || region.is_some() => {
                Error::WrongRegion { bucket: self.bucket.clone(), region }
            }
            (Some("SlowDown"), _) | (_, Some(429 | 503)) => {
                Error::Throttled { action, object, cause: self.with_endpoint(&cause) }
            }
            (Some("NoSuchBucket"), _) => Error::NoBucket { bucket: self.bucket.clone() },
            (Some("NoSuchKey"), _) => Error::Missing { object },
            (Some("QuotaExceeded" | "XMinioAdminBucketQuotaExceeded"), _) | (_, Some(507)) => {
                let cause = io::Error::new(io::ErrorKind::StorageFull, cause);
                Error::Io { action, object, cause }
            }
            (Some("ExpiredToken" | "InvalidToken" | "AuthorizationHeaderMalformed"), _)
            | (_, Some(401 | 403)) => Error::Refused { object, cause },
            (None, None) if is_about_credentials(error) => Error::Refused { object, cause },
            _ => self.unavailable(action, key, &cause),
        }
    }

    /// Awaits `request` under a deadline that allows for `upload` bytes. The outer error is the
    /// timeout, and the request's own result is returned inside.
    async fn with_deadline<T>(
        &self,
        (action, key): (&'static str, &str),
        upload: usize,
        request: impl Future<Output = T>,
    ) -> Result<T> {
        let limit = SILENCE_TIMEOUT + Duration::from_secs((upload / SLOWEST_UPLOAD) as u64);
        // The SDK's futures are large. Unboxed, they would be part of every caller's future.
        let reply = timeout(limit, Box::pin(request)).await;
        reply.map_err(|_| self.unavailable(action, key, "no reply in time"))
    }

    /// Text that is equal for two connections only if they reach the same objects.
    pub fn identity(&self) -> String {
        let endpoint = self.endpoint.as_deref().unwrap_or_default();
        format!("{} {}", endpoint.trim_end_matches('/'), self.url(""))
    }

    /// Returns the part of `range` that the object has.
    pub async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let request = self.client.get_object().bucket(&self.bucket).key(self.full_key(key));
        let request = request.range(format!("bytes={}-{}", range.start, range.end - 1));
        match self.with_deadline(("read", key), 0, request.send()).await? {
            Ok(reply) => {
                let bytes = body(reply, range.end - range.start).await;
                bytes.map_err(|cause| self.unavailable("read", key, &cause))
            }
            Err(error) if status(&error) == Some(416) => Ok(Bytes::new()),
            Err(error) => Err(self.error("read", key, &error)),
        }
    }

    pub async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        let reply =
            self.with_deadline(("write", key), bytes.len(), self.put(key, bytes).send()).await?;
        reply.map(drop).map_err(|error| self.error("write", key, &error))
    }

    /// Writes an object unless it exists, and returns whether it was written.
    pub async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let (len, request) = (bytes.len(), self.put(key, bytes).if_none_match("*"));
        match self.with_deadline(("write", key), len, request.send()).await? {
            Ok(_) => Ok(true),
            Err(error) if status(&error) == Some(412) => Ok(false),
            Err(error) => Err(self.error("write", key, &error)),
        }
    }

    pub async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let root = self.full_key(&format!("{folder}/"));
        let list = |prefix: &str| {
            let request = self.client.list_objects_v2().bucket(&self.bucket);
            request.prefix(format!("{root}{prefix}")).into_paginator().send()
        };
        let (mut pages, mut is_narrowed, mut entries) =
            (list(prefix), !prefix.is_empty(), Vec::new());
        while let Some(page) = self.with_deadline(("list", folder), 0, pages.next()).await? {
            // A directory bucket takes only a prefix that ends in a slash.
            if is_narrowed && page.as_ref().is_err_and(|error| status(error) == Some(400)) {
                (pages, is_narrowed, entries) = (list(""), false, Vec::new());
                continue;
            }
            let page = page.map_err(|error| self.error("list", folder, &error))?;
            for object in page.contents() {
                let entry = || {
                    let file = object.key()?.strip_prefix(&root)?.to_owned();
                    let modified = (*object.last_modified()?).try_into().ok()?;
                    Some(Entry { file, size: object.size()?.try_into().ok()?, modified })
                };
                let garbled = || self.unavailable("list", folder, "the reply makes no sense");
                entries.push(entry().ok_or_else(garbled)?);
            }
        }
        entries.retain(|entry| entry.file.starts_with(prefix));
        Ok(entries)
    }

    pub async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let source = format!("{}/{}", self.bucket, self.full_key(from));
        let source: String = form_urlencoded::byte_serialize(source.as_bytes()).collect();
        let request = self.client.copy_object().bucket(&self.bucket).key(self.full_key(to));
        let request = request.copy_source(source.replace('+', "%20").replace("%2F", "/"));
        let reply = self.with_deadline(("copy", from), 0, request.send()).await?;
        reply.map(drop).map_err(|error| self.error("copy", from, &error))
    }

    /// Deletes an object. Returns whether the server only put a delete marker over it.
    pub async fn delete(&self, key: &str) -> Result<bool> {
        let request = self.client.delete_object().bucket(&self.bucket).key(self.full_key(key));
        let reply = self.with_deadline(("delete", key), 0, request.send()).await?;
        match reply {
            Ok(reply) => Ok(reply.delete_marker() == Some(true)),
            // Amazon answers 204 for a key that is absent, and Google Cloud Storage 404.
            Err(error) if error.code() == Some("NoSuchKey") => Ok(false),
            Err(error) => Err(self.error("delete", key, &error)),
        }
    }
}

/// Reads a reply's body, and fails if it stalls or is longer than `limit`.
async fn body(mut reply: GetObjectOutput, limit: u64) -> Result<Bytes, String> {
    let announced = reply.content_length().and_then(|len| u64::try_from(len).ok()).unwrap_or(0);
    let capacity = usize::try_from(announced.min(limit).min(pack::MAX_SIZE)).unwrap_or(0);
    let mut bytes = BytesMut::with_capacity(capacity);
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

pub(crate) fn status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

/// Whether a request was never sent, because no credentials could be had for it.
pub(crate) fn is_about_credentials(error: &(dyn StdError + 'static)) -> bool {
    // Every failure of a provider is a `CredentialsError`. The SDK's cache of credentials has no
    // type for its own failures (a provider that hangs, or returns expired keys), only a message.
    let is_from_cache = |cause: &str| {
        cause.starts_with("credential resolution ") || cause.starts_with("credential source ")
    };
    chain(error).any(|link| link.is::<CredentialsError>()) || is_from_cache(&root_cause(error))
}

fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&link| link.source())
}

/// The innermost message of an error, on one line. The SDK's outer messages say little ("dispatch
/// failure").
pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error).to_string();
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_about_credentials_by_its_type_and_not_by_a_word_in_its_message() {
        assert!(is_about_credentials(&CredentialsError::provider_error("the process failed")));
        assert!(!is_about_credentials(&io::Error::other("cannot resolve credentials.example")));
    }
}

//! Objects under a prefix of an S3 bucket, through failures of the network and changes of keys.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::connection::Connection;
use super::files::Stamp;
use super::{Backend, Entry};
use crate::{AwsEnv, Error, Result};

/// No attempt begins later than this after the first.
const DEADLINE: Duration = Duration::from_secs(40);
/// Each wait is a random part of a span that doubles, so that hosts do not return in step.
const BACKOFF: Range<Duration> = Duration::from_millis(20)..Duration::from_secs(2);
/// How often refusals make a new client though no file changed. A `credential_process` or a
/// container endpoint may have new keys all the same.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Outlives its clients: one that fails is replaced if newer settings may cure that.
pub(crate) struct S3 {
    env: AwsEnv,
    current: Mutex<Arc<Connection>>,
    /// Lets requests that fail together share one new client.
    renewing: tokio::sync::Mutex<()>,
    has_left_marker: AtomicBool,
}

impl S3 {
    pub async fn connect(bucket: &str, prefix: &str, env: &AwsEnv) -> Result<Self> {
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let current = Mutex::new(Arc::new(Connection::new(bucket.to_owned(), prefix, env).await?));
        let (renewing, has_left_marker) = Default::default();
        Ok(Self { env: env.clone(), current, renewing, has_left_marker })
    }

    /// Whether the caller's AWS files are as they were when the client was built.
    pub async fn is_current(&self) -> Result<bool> {
        let now = Stamp::take(&self.env).await?;
        Ok(self.connection().stamp.holds(&now))
    }

    fn connection(&self) -> Arc<Connection> {
        self.current.lock().clone()
    }

    /// Runs `request` until it has an answer, or has used up its attempts or its time. The SDK would
    /// retry only up to a reply's headers.
    async fn attempt<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (began, mut span) = (Instant::now(), BACKOFF.start);
        for _ in 1..self.connection().attempts {
            match self.attempt_once(&request).await {
                Err(Error::Unavailable { .. }) if began.elapsed() < DEADLINE => {}
                other => return other,
            }
            sleep(span.mul_f64(fastrand::f64())).await;
            span = BACKOFF.end.min(2 * span);
        }
        self.attempt_once(&request).await
    }

    /// Runs `request`, and once more if its failure leads to a new client.
    async fn attempt_once<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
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
        let (bytes, tries) = (&bytes, &AtomicU32::new(0));
        let create = |it: Arc<Connection>| async move {
            tries.fetch_add(1, Relaxed);
            it.create(key, bytes.clone()).await
        };
        let is_created = self.attempt(create).await?;
        if is_created || tries.load(Relaxed) == 1 {
            return Ok(is_created);
        }
        // If a reply was lost, the next attempt is refused on account of our own write. That may
        // have been replaced since, so another's bytes do not prove that it never was there.
        match self.read(key, 0..bytes.len() as u64 + 1).await? == bytes {
            true => Ok(true),
            false => Err(self.connection().unavailable("write", key, "another writer has it")),
        }
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        self.attempt(|it| async move { it.list(folder, prefix).await }).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.attempt(|it| async move { it.copy(from, to).await }).await?;
        self.delete(from).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let left_marker = self.attempt(|it| async move { it.delete(key).await }).await?;
        self.has_left_marker.fetch_or(left_marker, Relaxed);
        Ok(())
    }

    fn keeps_deleted_objects(&self) -> bool {
        self.has_left_marker.load(Relaxed)
    }
}

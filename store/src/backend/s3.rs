//! A back end that keeps objects under a prefix of an S3 bucket. It retries requests through
//! network failures and changes of credentials.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::sleep;

use super::connection::Connection;
use super::{Backend, Entry, SharedClient, Throttling};
use crate::error::optional;
use crate::{Error, Result, key};

/// No retry begins later than this after a request's first attempt.
const DEADLINE: Duration = Duration::from_secs(40);
/// The first and the longest backoff. Each wait is a random part of a span that doubles, so that
/// hosts do not retry in step.
const BACKOFF: Range<Duration> = Duration::from_millis(20)..Duration::from_secs(2);

/// One store handle's access to a bucket.
pub(crate) struct S3 {
    shared_client: Arc<SharedClient>,
    throttling: Arc<Throttling>,
    /// Whether a delete has left a delete marker, which shows that the bucket is versioned.
    has_left_marker: AtomicBool,
}

impl S3 {
    pub fn new(shared_client: Arc<SharedClient>, throttling: Arc<Throttling>) -> Self {
        Self { shared_client, throttling, has_left_marker: AtomicBool::new(false) }
    }

    fn connection(&self) -> Arc<Connection> {
        self.shared_client.connection()
    }

    /// Runs `request` until it has an answer, or has used up its attempts or its time. The SDK's
    /// own retries are not enough, since they end once a reply's headers have arrived. If the
    /// handle waits out throttling, the attempts start afresh after each wait.
    async fn with_retries<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let round = || async {
            let (began, mut span) = (Instant::now(), BACKOFF.start);
            for _ in 1..self.connection().attempts {
                match self.shared_client.run(&request).await {
                    Err(error @ Error::Throttled { .. }) if self.throttling.may_wait() => {
                        return Err(error);
                    }
                    Err(Error::Unavailable { .. } | Error::Throttled { .. })
                        if began.elapsed() < DEADLINE => {}
                    other => return other,
                }
                sleep(span.mul_f64(fastrand::f64())).await;
                span = BACKOFF.end.min(2 * span);
            }
            self.shared_client.run(&request).await
        };
        self.throttling.retry_while_throttled(round).await
    }

    /// Tests the server with a file in `tmp/`, and describes the first of `Backend`'s guarantees
    /// that it breaks.
    async fn broken_guarantee(&self, file: &str, key: &str) -> Result<Option<&'static str>> {
        // Contents are told apart by their lengths, which a garbled reply leaves as they are.
        let bytes = |len| Bytes::from(vec![b'x'; len]);
        let seen = || async {
            let read = optional(self.read(key, 0..8).await)?.map(|it| it.len() as u64);
            let listed = self.list(key::STAGING, file).await?.first().map(|it| it.size);
            Ok::<_, Error>([read, listed])
        };
        self.write(key, bytes(1)).await?;
        if self.with_retries(|it| async move { it.create(key, bytes(2)).await }).await? {
            return Ok(Some("ignores If-None-Match, so two writers could both take one name"));
        }
        let stale = "does not show a change to the reads and listings that follow it, so a \
                     collector could delete what is in use";
        if seen().await? != [Some(1); 2] {
            return Ok(Some(stale));
        }
        self.write(key, bytes(3)).await?;
        Ok((seen().await? != [Some(3); 2]).then_some(stale))
    }
}

#[async_trait]
impl Backend for S3 {
    fn identity(&self) -> String {
        self.connection().identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let range = &range;
        self.with_retries(|it| async move { it.read(key, range.clone()).await }).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        let bytes = &bytes;
        self.with_retries(|it| async move { it.write(key, bytes.clone()).await }).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let (bytes, tries) = (&bytes, &AtomicU32::new(0));
        let create = |it: Arc<Connection>| async move {
            tries.fetch_add(1, Relaxed);
            it.create(key, bytes.clone()).await
        };
        let is_created = self.with_retries(create).await?;
        if is_created || tries.load(Relaxed) == 1 {
            return Ok(is_created);
        }
        // If a reply was lost, the next attempt is refused because of our own write. That write may
        // have been replaced since, so another writer's bytes do not prove that ours were never
        // there.
        match self.read(key, 0..bytes.len() as u64 + 1).await? == bytes {
            true => Ok(true),
            false => Err(self.connection().unavailable("write", key, "another writer has it")),
        }
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        self.with_retries(|it| async move { it.list(folder, prefix).await }).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.with_retries(|it| async move { it.copy(from, to).await }).await?;
        self.delete(from).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let left_marker = self.with_retries(|it| async move { it.delete(key).await }).await?;
        self.has_left_marker.fetch_or(left_marker, Relaxed);
        Ok(())
    }

    async fn probe(&self) -> Result<()> {
        // If this process dies, a collector deletes the file, because its name starts with `.tmp`.
        let file = format!(".tmp-probe-{:016x}", fastrand::u64(..));
        let key = format!("{}/{file}", key::STAGING);
        let broken = self.broken_guarantee(&file, &key).await;
        let deleted = self.delete(&key).await;
        match broken? {
            Some(flaw) => Err(Error::Unfit { store: self.connection().url(""), flaw }),
            None => deleted,
        }
    }

    fn keeps_deleted_objects(&self) -> bool {
        self.has_left_marker.load(Relaxed)
    }
}

//! Objects under a prefix of an S3 bucket, through failures of the network and changes of keys.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::sleep;

use super::connection::Connection;
use super::{Backend, Clients, Entry, Throttling};
use crate::error::optional;
use crate::{Error, Result, key};

/// No attempt begins later than this after the first.
const DEADLINE: Duration = Duration::from_secs(40);
/// Each wait is a random part of a span that doubles, so that hosts do not return in step.
const BACKOFF: Range<Duration> = Duration::from_millis(20)..Duration::from_secs(2);

/// One handle's view of a bucket.
pub(crate) struct S3 {
    clients: Arc<Clients>,
    throttling: Arc<Throttling>,
    has_left_marker: AtomicBool,
}

impl S3 {
    pub fn new(clients: Arc<Clients>, throttling: Arc<Throttling>) -> Self {
        Self { clients, throttling, has_left_marker: AtomicBool::new(false) }
    }

    fn connection(&self) -> Arc<Connection> {
        self.clients.connection()
    }

    /// Runs `request` until it has an answer, or has used up its attempts or its time. The SDK would
    /// retry only up to a reply's headers. A handle that waits out throttling starts afresh after each wait.
    async fn attempt<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let round = || async {
            let (began, mut span) = (Instant::now(), BACKOFF.start);
            for _ in 1..self.connection().attempts {
                match self.clients.run(&request).await {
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
            self.clients.run(&request).await
        };
        self.throttling.outlast(round).await
    }

    /// Returns the first of a back end's promises that the server breaks for `file` in `tmp/`.
    async fn broken_promise(&self, file: &str, key: &str) -> Result<Option<&'static str>> {
        // Contents are told apart by their lengths, which a garbled reply leaves as they are.
        let bytes = |len| Bytes::from(vec![b'x'; len]);
        let seen = || async {
            let read = optional(self.read(key, 0..8).await)?.map(|it| it.len() as u64);
            let listed = self.list(key::STAGING, file).await?.first().map(|it| it.size);
            Ok::<_, Error>([read, listed])
        };
        self.write(key, bytes(1)).await?;
        if self.attempt(|it| async move { it.create(key, bytes(2)).await }).await? {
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

    async fn probe(&self) -> Result<()> {
        // A collector clears away such a file if this process dies.
        let file = format!(".tmp-probe-{:016x}", fastrand::u64(..));
        let key = format!("{}/{file}", key::STAGING);
        let broken = self.broken_promise(&file, &key).await;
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

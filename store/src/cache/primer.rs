//! Writes a new snapshot's or image's chunks to the shared cache while they go to the store.

use std::sync::Arc;

use tokio::task::JoinHandle;

use super::shared::SharedCache;
use crate::chunk::Chunk;

/// How many chunks go to the servers in one round trip.
const BATCH: usize = 128;

/// It has one batch on its way while it fills the next. A failure costs only speed, as in any cache.
pub(crate) struct Primer {
    cache: Arc<SharedCache>,
    batch: Vec<Chunk>,
    sending: Option<JoinHandle<()>>,
}

impl Primer {
    pub(super) fn new(cache: Arc<SharedCache>) -> Self {
        Self { cache, batch: Vec::new(), sending: None }
    }

    pub async fn add(&mut self, chunk: &Chunk) {
        self.batch.push(chunk.clone());
        if self.batch.len() == BATCH {
            self.send_batch().await;
        }
    }

    /// Returns once each server has all that was added, or has failed.
    pub async fn flush(&mut self) {
        self.send_batch().await;
        self.wait().await;
    }

    async fn send_batch(&mut self) {
        self.wait().await;
        self.sending = Some(self.cache.clone().put(std::mem::take(&mut self.batch)));
    }

    async fn wait(&mut self) {
        futures::future::join_all(self.sending.take()).await;
    }
}

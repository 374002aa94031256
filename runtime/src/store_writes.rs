//! Lets a shutdown wait for the writes to stores that are under way.

use tokio::sync::RwLock;

/// Counts the operations that write to a store. A write that is cut off loses the user's work.
#[derive(Default)]
pub struct StoreWrites(RwLock<()>);

impl StoreWrites {
    /// Marks a write as under way, until the result is dropped.
    pub async fn begin(&self) -> impl Send + Sync + '_ {
        self.0.read().await
    }

    /// Returns once no write is under way. Writes that begin meanwhile wait until then.
    pub async fn wait_until_idle(&self) {
        drop(self.0.write().await);
    }
}

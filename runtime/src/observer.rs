//! What the runtime tells its embedder about finished operations, for metrics.

use mvm_api::{Restored, SnapshotCreated};

/// How a VM was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartKind {
    Boot,
    /// From a snapshot, under a new name or in the place of another VM.
    Restore,
    Fork,
    /// A standby VM was given a name and resumed.
    Take,
    Wake,
}

/// Receives events before the operation returns, so its methods must not block.
pub trait Observer: Send + Sync {
    fn vm_started(&self, kind: StartKind, started: &Restored);
    fn snapshot_created(&self, created: &SnapshotCreated);
}

//! Releases the volumes and removes the pins that no VM has any more.

use std::sync::Arc;

use tokio::time::{sleep, timeout};

use super::Lifecycle;
use super::retry::MAX_RETRY_DELAY;
use crate::error::Result;
use crate::record::Record;
use crate::vm::Vm;

impl Lifecycle {
    /// Finishes what a crash, an outage or a failed start has left undone. It never returns.
    pub(super) async fn keep_tidy(self: Arc<Self>) {
        let release_volumes = async {
            loop {
                let volumes = &self.launcher.volumes;
                volumes.release_unused().await.unwrap_or_else(|error| tracing::warn!("{error}"));
                // A start that has failed leaves a claim which no VM has.
                let _ = timeout(MAX_RETRY_DELAY, volumes.guard_dropped()).await;
            }
        };
        let remove_pins = async {
            loop {
                while let Err(error) = self.pins.remove_orphans().await {
                    tracing::warn!("{error}");
                    sleep(MAX_RETRY_DELAY).await;
                }
                self.pins.orphaned.notified().await;
            }
        };
        tokio::join!(release_volumes, remove_pins);
    }

    /// Releases the unused volumes and removes the orphaned pins once, for a shutdown.
    /// A pin that stays costs only space, so the result is that of
    /// saving the volumes.
    pub(super) async fn tidy_up(&self) -> Result<()> {
        let (volumes, pins) = (self.launcher.volumes.release_unused(), self.pins.remove_orphans());
        let (volumes, pins) = tokio::join!(volumes, pins);
        pins.unwrap_or_else(|error| tracing::warn!("{error}"));
        volumes
    }

    /// Frees the pages that a VM which was removed or rolled back has had in the store. If that fails,
    /// `keep_tidy` goes on trying.
    pub(super) async fn unpin_removed(&self, vm: &Vm, record: &Record) {
        // A sleep that is under way may yet write the pin.
        let _transition = vm.lock_for_transition().await;
        let unpin = async { self.pins.remove(&record.pin_name(vm.name())?).await };
        unpin.await.unwrap_or_else(|_| self.pins.orphaned.notify_one());
    }
}

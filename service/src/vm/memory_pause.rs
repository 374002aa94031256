//! Pauses a VM while its host is short of memory, and resumes it afterwards.
//!
//! Such a pause is marked by a file in the VM's folder, so that the next service tells it from a
//! user's pause and ends it too.

use std::fmt::Display;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use mvm_vmm::Activity;

use super::Vm;
use crate::error::Result;

impl Vm {
    pub fn is_paused_for_memory(&self) -> bool {
        self.paused_for_memory.load(SeqCst)
    }

    /// Pauses it in the background, unless it is paused already. If it cannot be paused now, as during
    /// a capture, the caller's next call tries again.
    pub fn pause_for_memory(self: &Arc<Self>, shortage: &impl Display) {
        if self.is_paused_for_memory() {
            return;
        }
        let (vm, shortage) = (self.clone(), shortage.to_string());
        tokio::spawn(async move {
            let Ok(_turn) = vm.pausing.try_lock() else { return };
            if let Ok(true) = vm.pause_if_running().await {
                tracing::warn!(vm = %vm.name, "paused a VM that was growing, since {shortage}");
            }
        });
    }

    /// Resumes it in the background, if `pause_for_memory` has paused it.
    pub fn resume_after_memory_pause(self: &Arc<Self>) {
        if !self.is_paused_for_memory() || self.has_ended() {
            return;
        }
        let vm = self.clone();
        tokio::spawn(async move {
            let Ok(_turn) = vm.pausing.try_lock() else { return };
            if vm.is_paused_for_memory() && vm.call("resume", |vmm| vmm.resume()).await.is_ok() {
                vm.set_paused_for_memory(false);
                tracing::info!(vm = %vm.name, "resumed a VM, since memory is available again");
            }
        });
    }

    /// The caller must hold `pausing`.
    pub(super) fn set_paused_for_memory(&self, is_paused: bool) {
        let (has_dir, marker) = (self.has_dir.lock(), self.dir.memory_pause_marker());
        if self.paused_for_memory.swap(is_paused, SeqCst) != is_paused && *has_dir {
            // If this fails, the next service takes the pause for the user's.
            let _ = if is_paused { fs::write(marker, []) } else { fs::remove_file(marker) };
        }
    }

    async fn pause_if_running(&self) -> Result<bool> {
        if self.call("reach", |vmm| vmm.status()).await?.activity == Activity::Paused {
            return Ok(false);
        }
        // The mark comes first, so that a crash of the service leaves no VM paused without it.
        self.set_paused_for_memory(true);
        let paused = self.call("pause", |vmm| vmm.pause()).await;
        self.set_paused_for_memory(paused.is_ok());
        paused.map(|()| true)
    }
}

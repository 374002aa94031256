//! Starts a VM that has ended again, as its restart policy says.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::Lifecycle;
use crate::error::Error;
use crate::vm::{Vm, VmView};
use crate::vmm::Marker;

/// The first and the longest delay before a restart. It doubles while the VM keeps ending early.
const MIN_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
/// A VM that has run for this long is restarted after the first delay.
const HEALTHY_RUN: Duration = Duration::from_secs(10);

impl Lifecycle {
    pub(super) async fn restart_by_policy(&self, vm: &Vm, view: &VmView) {
        let (record, exit_code) = (&view.record, view.exit().map_or(0, |exit| exit.code()));
        if record.started().elapsed().is_ok_and(|ran| ran > HEALTHY_RUN) {
            vm.early_ends().store(0, Relaxed);
        }
        let mut restarts = record.restarts;
        while record.instance.restart.is_some_and(|policy| policy.restarts(exit_code, restarts)) {
            let early_ends = vm.early_ends().fetch_add(1, Relaxed);
            let delay =
                MIN_RESTART_DELAY.saturating_mul(1 << early_ends.min(16)).min(MAX_RESTART_DELAY);
            tokio::select! {
                () = vm.changed_from(view) => return,
                () = sleep(delay) => {}
            }
            let _transition = vm.lock_for_transition().await;
            if vm.has_changed_from(view) || view.dir.has_marker(Marker::Killed) {
                return;
            }
            restarts += 1;
            match Box::pin(self.launcher.boot_again(vm, view, None, None, restarts)).await {
                Ok(()) | Err(Error::ShuttingDown) => return,
                Err(error) => tracing::warn!(vm = %vm.name(), "cannot restart it: {error}"),
            }
        }
    }
}

//! How the supervisor's tasks repeat and report work that nobody waits for.

use std::time::Duration;

use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::vm::{Vm, VmView};

/// The first and the longest delay after such work has failed.
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(1);
pub(super) const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

/// Repeats `attempt` with growing delays until it succeeds, or the VM has left the process in `view`.
/// The work is boxed, since thousands of these futures may be waiting.
pub(super) async fn repeat_until_done<F>(vm: &Vm, view: &VmView, attempt: impl Fn() -> F)
where
    F: Future<Output = Result<()>>,
{
    let mut delay = RETRY_DELAY;
    while let Err(error) = Box::pin(attempt()).await {
        if matches!(error, Error::ShuttingDown) {
            return;
        } else if delay == RETRY_DELAY {
            tracing::warn!(vm = %vm.name(), "{error}");
        }
        tokio::select! {
            () = vm.changed_from(view) => return,
            () = sleep(delay) => delay = MAX_RETRY_DELAY.min(delay * 2),
        }
    }
}

/// Logs a failure, unless the VM's end has caused it.
pub(super) fn log(vm: &Vm, result: Result<()>) {
    match result {
        Ok(()) | Err(Error::VmEnded { .. } | Error::UnknownVm(_) | Error::ShuttingDown) => {}
        Err(error) => tracing::warn!(vm = %vm.name(), "{error}"),
    }
}

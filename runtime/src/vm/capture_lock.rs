//! The right to capture a VM, which its owner task grants to one snapshot or fork at a time.

use tokio::sync::oneshot;

use crate::error::Result;
use crate::vmm::VmmProcess;

/// While this lives, the VM is in the state `Capturing`, and only the holder pauses or resumes it.
pub(crate) struct CaptureLock {
    vmm: VmmProcess,
    is_paused: bool,
    /// Tells the owner, when the lock is dropped, whether the VM is paused.
    done: Option<oneshot::Sender<bool>>,
}

impl CaptureLock {
    pub(super) fn new(vmm: VmmProcess, is_paused: bool) -> (Self, oneshot::Receiver<bool>) {
        let (done, receiver) = oneshot::channel();
        (Self { vmm, is_paused, done: Some(done) }, receiver)
    }

    /// Runs `work`. With `needs_guest`, a paused VM is resumed for that time, since its agent could not
    /// do its part otherwise.
    pub async fn run<T>(
        &mut self,
        needs_guest: bool,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if !(self.is_paused && needs_guest) {
            return work.await;
        }
        self.vmm.call("resume", |vmm| vmm.resume()).await?;
        self.is_paused = false;
        let result = work.await;
        match self.vmm.call("pause", |vmm| vmm.pause()).await {
            Ok(()) => self.is_paused = true,
            Err(error) => tracing::warn!("{error}"),
        }
        result
    }
}

impl Drop for CaptureLock {
    fn drop(&mut self) {
        // The owner has stopped listening if the process has ended.
        let _ = self.done.take().map(|done| done.send(self.is_paused));
    }
}

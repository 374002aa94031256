//! How much memory this host has promised to its VMs, and whether it has room for more.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::process::AsyncProcess;

/// A VMM, and the memory size of its VM in bytes.
type Entry = (Weak<AsyncProcess>, u64);

/// Decides whether another VM may start. Each VM counts with its whole memory size, for as long as its
/// VMM lives.
#[derive(Default)]
pub struct MemoryLedger {
    entries: Mutex<Vec<Entry>>,
    /// Set while the memory that is really in use leaves no room, whatever the sizes add up to.
    shortage: watch::Sender<Option<String>>,
    /// The preloaded VMMs and their pids. They belong to no VM, and hold private pages.
    preloaded: Mutex<Vec<(Weak<AsyncProcess>, u32)>>,
}

impl MemoryLedger {
    /// Fails if `admit` would, or if there is a shortage. Call it before any work is done for a start.
    pub(crate) fn check(&self, wanted: u64, limit: u64) -> Result<()> {
        check(&mut self.entries.lock(), wanted, limit)?;
        self.shortage.borrow().clone().map_or(Ok(()), |cause| Err(Error::LowMemory(cause)))
    }

    /// Counts a new VM, unless that would take the total over `limit`.
    pub(crate) fn admit(&self, vmm: &Arc<AsyncProcess>, bytes: u64, limit: u64) -> Result<()> {
        self.preloaded.lock().retain(|(other, _)| other.as_ptr() != Arc::as_ptr(vmm));
        let mut entries = self.entries.lock();
        check(&mut entries, bytes, limit).map(|()| entries.push((Arc::downgrade(vmm), bytes)))
    }

    /// Counts a VM that runs already, whatever the limit.
    pub(crate) fn add_running(&self, vmm: &Arc<AsyncProcess>, bytes: u64) {
        self.entries.lock().push((Arc::downgrade(vmm), bytes));
    }

    /// While there is a shortage, `check` refuses every start with its description.
    pub(super) fn set_shortage(&self, shortage: Option<String>) {
        self.shortage.send_replace(shortage);
    }

    /// Returns once there is a shortage.
    pub(crate) async fn wait_for_shortage(&self) {
        let _ = self.shortage.subscribe().wait_for(Option::is_some).await;
    }

    /// Notes a preloaded VMM, until it ends or `admit` counts it as a VM.
    pub(crate) fn add_preloaded(&self, vmm: &Arc<AsyncProcess>, pid: u32) {
        let mut preloaded = self.preloaded.lock();
        preloaded.retain(|(vmm, _)| vmm.strong_count() > 0);
        preloaded.push((Arc::downgrade(vmm), pid));
    }

    pub(super) fn preloaded_pids(&self) -> Vec<u32> {
        let preloaded = self.preloaded.lock();
        preloaded.iter().filter(|(vmm, _)| vmm.strong_count() > 0).map(|&(_, pid)| pid).collect()
    }
}

fn check(entries: &mut Vec<Entry>, wanted: u64, limit: u64) -> Result<()> {
    let total = |entries: &[Entry]| entries.iter().map(|(_, bytes)| bytes).sum::<u64>();
    entries.retain(|(vmm, _)| vmm.strong_count() > 0);
    if total(entries) + wanted > limit {
        // This takes a system call for each VMM, so it is left until it matters.
        entries.retain(|(vmm, _)| vmm.upgrade().is_some_and(|vmm| !vmm.has_ended()));
    }
    match total(entries) {
        promised if promised + wanted > limit => Err(Error::HostFull { promised, wanted, limit }),
        _ => Ok(()),
    }
}

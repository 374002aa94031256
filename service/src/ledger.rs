//! How much memory this host has promised to its VMs, and whether it has room for more.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::vm::Watched;

/// A VM counts with its whole size, for as long as its VMM lives.
#[derive(Default)]
pub(crate) struct Ledger {
    entries: Mutex<Vec<(Weak<Watched>, u64)>>,
    /// Set while the memory that is really in use leaves no room, whatever the sizes add up to.
    shortage: Mutex<Option<String>>,
}

impl Ledger {
    /// Refuses what `admit` would, and any start during a shortage, before any work is done for it.
    pub fn check(&self, wanted: u64, limit: u64) -> Result<()> {
        check(&mut self.entries.lock(), wanted, limit)?;
        self.shortage.lock().clone().map_or(Ok(()), |cause| Err(Error::LowMemory(cause)))
    }

    pub fn admit(&self, vmm: &Arc<Watched>, bytes: u64, limit: u64) -> Result<()> {
        let mut entries = self.entries.lock();
        check(&mut entries, bytes, limit).map(|()| entries.push((Arc::downgrade(vmm), bytes)))
    }

    /// While there is a shortage, `check` refuses every start with its description.
    pub fn set_shortage(&self, shortage: Option<String>) {
        *self.shortage.lock() = shortage;
    }

    /// For a VM that runs already.
    pub fn note(&self, vmm: &Arc<Watched>, bytes: u64) {
        self.entries.lock().push((Arc::downgrade(vmm), bytes));
    }
}

fn check(entries: &mut Vec<(Weak<Watched>, u64)>, wanted: u64, limit: u64) -> Result<()> {
    let total = |entries: &[(_, u64)]| entries.iter().map(|(_, bytes)| bytes).sum::<u64>();
    entries.retain(|(vmm, _)| vmm.strong_count() > 0);
    if total(entries) + wanted > limit {
        // This takes a system call for each, so it is left until it matters.
        entries.retain(|(vmm, _)| vmm.upgrade().is_some_and(|vmm| !vmm.process().has_ended()));
    }
    match total(entries) {
        promised if promised + wanted > limit => Err(Error::HostFull { promised, wanted, limit }),
        _ => Ok(()),
    }
}

//! How much memory this host has promised to its VMs.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::vm::Watched;

/// A VM counts with its whole size, for as long as its VMM lives.
#[derive(Default)]
pub(crate) struct Ledger(Mutex<Vec<(Weak<Watched>, u64)>>);

impl Ledger {
    /// Refuses what `admit` would, before any work is done for it.
    pub fn check(&self, wanted: u64, limit: u64) -> Result<()> {
        check(&mut self.0.lock(), wanted, limit)
    }

    pub fn admit(&self, vmm: &Arc<Watched>, bytes: u64, limit: u64) -> Result<()> {
        let mut entries = self.0.lock();
        check(&mut entries, bytes, limit).map(|()| entries.push((Arc::downgrade(vmm), bytes)))
    }

    /// For a VM that runs already.
    pub fn note(&self, vmm: &Arc<Watched>, bytes: u64) {
        self.0.lock().push((Arc::downgrade(vmm), bytes));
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

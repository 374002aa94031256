//! The file `/run/mvm/metadata`. It may hold secrets, so it is emptied for each snapshot.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use mvm_wire::mailbox::MAX_METADATA;

use super::{mailbox, vm_files};
use crate::Context;

/// The open metadata file. It is wiped and refilled in place while the guest is frozen. So no
/// process finds it empty, and a descriptor from before the snapshot reads the clone's own
/// metadata.
pub(super) struct Metadata(File);

impl Metadata {
    pub fn create() -> io::Result<Self> {
        let file = vm_files::create_read_only(&vm_files::shared("metadata"));
        file.map(Self).context("create the metadata's file")
    }

    /// Overwrites the file with zeroes, and truncates it.
    pub fn wipe(&self) -> io::Result<()> {
        let file = &self.0;
        // A kernel that was booted with `init_on_free=0` does not clear the pages that it frees.
        let len = MAX_METADATA.min(file.metadata()?.len().try_into().unwrap_or(0));
        file.write_all_at(&vec![0; len], 0)?;
        file.set_len(0)
    }

    /// Copies the metadata from the mailbox into the file.
    pub fn fill(&self) -> io::Result<()> {
        self.0.write_all_at(&mailbox::metadata(), 0).context("write the metadata")
    }
}

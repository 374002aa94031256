//! The file that holds this VM's metadata, and that no snapshot may hold.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::{mailbox, sys};
use crate::Context;

const PATH: &str = "/run/mvm/metadata";

pub(super) struct Metadata(File);

impl Metadata {
    pub fn create() -> io::Result<Self> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o444).open(PATH);
        file.map(Self).context(format_args!("create {PATH}"))
    }

    /// Whoever opens the file from now on waits until `fill`, and so never finds it empty.
    pub fn wipe(&self) -> io::Result<()> {
        // It fails if a process has the file open, and that must not keep the secret in.
        let _ = sys::set_lease(&self.0, true);
        // The kernel does not clear the pages that it frees.
        let len = self.0.metadata()?.len().min(mvm_wire::mailbox::MAX_METADATA as u64);
        self.0.write_all_at(&vec![0; len.try_into().unwrap_or(0)], 0)?;
        self.0.set_len(0)
    }

    pub fn fill(&self) -> io::Result<()> {
        let written = self.0.write_all_at(&mailbox::metadata(), 0);
        let _ = sys::set_lease(&self.0, false);
        written.context(format_args!("write {PATH}"))
    }
}

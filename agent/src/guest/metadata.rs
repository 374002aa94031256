//! The file that holds this VM's metadata, and that no snapshot may hold.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::{io, mem};

use mvm_wire::mailbox::MAX_METADATA;
use parking_lot::Mutex;

use super::{mailbox, root, sys};
use crate::Context;

const NAME: &str = "metadata";

pub(super) struct Metadata(Mutex<File>);

impl Metadata {
    pub fn create() -> io::Result<Self> {
        Ok(Self(Mutex::new(replace()?)))
    }

    /// Whoever opens the file from now on waits until `fill`, and so never finds it empty.
    pub fn wipe(&self) -> io::Result<()> {
        let old = mem::replace(&mut *self.0.lock(), replace()?);
        // The kernel does not clear the pages that it frees.
        let len = MAX_METADATA.min(old.metadata()?.len().try_into().unwrap_or(0));
        old.write_all_at(&vec![0; len], 0)?;
        old.set_len(0)
    }

    pub fn fill(&self) -> io::Result<()> {
        let file = self.0.lock();
        let written = file.write_all_at(&mailbox::metadata(), 0);
        // It fails if the lease has run out.
        let _ = sys::set_lease(&*file, false);
        written.context("write the metadata")
    }
}

/// Puts an empty file in place, under a lease. Only a file that no one has open can be leased.
fn replace() -> io::Result<File> {
    let replace = || {
        let file = tempfile::NamedTempFile::new_in(root::own_file(""))?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        sys::set_lease(file.as_file(), true)?;
        // A rename leaves the lease alone.
        Ok::<_, io::Error>(file.persist(root::own_file(NAME))?)
    };
    replace().context("create the metadata's file")
}

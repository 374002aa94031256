//! Reaches the files of a VM that has ended, for `cp` and `image commit`.
//!
//! The host never reads a guest's file system itself. So it boots an unnamed VM on the ended VM's
//! disks, whose agent mounts them and starts no command.

use std::sync::Arc;
use std::time::Duration;

use mvm_store::Store;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::time::timeout;

use super::{Lifecycle, kill, own_store};
use crate::error::Result;
use crate::vm::Vm;
use crate::volumes::ClaimGuard;

/// How long the unnamed VM may take to unmount the disks. Its agent has synced each copy already.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);

/// A VM whose agent has the files that were asked for. Keep this for as long as they are used.
pub struct FileAccess {
    pub vm: Vm,
    /// For a VM that has ended: what is needed to end the unnamed VM.
    temporary: Option<Temporary>,
}

struct Temporary {
    lifecycle: Arc<Lifecycle>,
    claims: Vec<ClaimGuard>,
    /// Keeps the ended VM from being started on the same disks.
    _transition: OwnedRwLockWriteGuard<()>,
}

impl Lifecycle {
    /// Gives access to a VM's files. With `writes`, an ended VM's volumes are claimed too.
    pub async fn access_files(
        self: &Arc<Self>,
        vm: &Vm,
        writes: bool,
        caller: Option<&Store>,
    ) -> Result<FileAccess> {
        if vm.view().exit().is_some() && vm.view().has_agent() {
            let (_transition, view) = (vm.lock_for_transition().await, vm.view());
            if view.exit().is_some() {
                let store = own_store::choose(&view, caller).await;
                let (vm, claims) = self.launcher.boot_for_files(&view, store, writes).await?;
                let temporary = Temporary { lifecycle: self.clone(), claims, _transition };
                return Ok(FileAccess { vm, temporary: Some(temporary) });
            }
        }
        Ok(FileAccess { vm: vm.clone(), temporary: None })
    }
}

impl FileAccess {
    /// Whether the VM ends when this is dropped.
    pub fn is_temporary(&self) -> bool {
        self.temporary.is_some()
    }
}

impl Drop for FileAccess {
    fn drop(&mut self) {
        let Some(Temporary { lifecycle, claims, _transition }) = self.temporary.take() else {
            return;
        };
        let vm = self.vm.clone();
        tokio::spawn(async move {
            let view = vm.view();
            if kill::send(&view, None).await.is_ok() {
                let _ = timeout(UNMOUNT_TIMEOUT, view.ended()).await;
            }
            vm.stop().await;
            drop(claims);
            let released =
                lifecycle.launcher.volumes.release_unused_among(view.record.source.claims());
            released.await.unwrap_or_else(|error| tracing::warn!("{error}"));
            drop(_transition);
        });
    }
}

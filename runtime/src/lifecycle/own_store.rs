//! Decides with which credentials and key a VM's store is opened for a sleep, a wake or a start.

use mvm_store::{AwsEnv, KeySource, Store, StoreConfig};

use crate::vm::VmView;

/// The store that `vm` was started with, if it has one.
///
/// If `caller` is the same store, its `AWS_*` variables take the place of the VM's, which may have
/// expired. So does its key, if that opens the VM's data, as it does after a `key change`.
pub(super) async fn choose(vm: &VmView, caller: Option<&Store>) -> Option<StoreConfig> {
    let mut own = vm.store().or(vm.record.source.sleep_store.as_deref())?.clone();
    let Some(caller) = caller.filter(|caller| caller.config().url == own.url) else {
        return Some(own);
    };
    let StoreConfig { aws, key, .. } = caller.config().clone();
    let has_another_key = key != own.key && key != KeySource::None;
    if has_another_key && opens_data_of(caller, vm).await {
        own.key = key.clone();
    }
    // The `AWS_*` variables also authorise KMS, so the caller's are taken only with the caller's key.
    if own.key == key && aws != AwsEnv::default() {
        own.aws = aws;
    }
    Some(own)
}

/// Whether the key of `store` opens each of the VM's volumes, and its pin or what it was started from.
async fn opens_data_of(store: &Store, vm: &VmView) -> bool {
    let source = &vm.record.source;
    for volume in &source.volumes {
        if store.volumes().find(&volume.mount.name).await.is_err() {
            return false;
        }
    }
    let origins = [
        (store.vms(), vm.record.pin_name(&vm.name).ok()),
        (store.clone(), source.origin.as_ref().map(|origin| origin.snapshot.clone())),
        (store.images(), source.image.clone()),
    ];
    for (names, name) in origins {
        let Some(name) = name else { continue };
        if names.find(&name).await.is_ok() {
            return true;
        }
    }
    false
}

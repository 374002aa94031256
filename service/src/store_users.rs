//! Keeps this host's record of its stores in step with the VMs, pools and services that use them.

use mvm_store::{Store, StoreConfig};

use crate::error::{Error, Result};
use crate::host::Host;

/// Records that an adopted VM or pool has a store, in case nothing says so yet: the first release
/// kept no such record. Otherwise a new store could be made there while that one is unmounted.
pub(crate) async fn note_adopted(host: &Host, config: &StoreConfig) {
    let noted = match host.stores.open(config).await {
        Ok(store) => host.stores.note_in_use(&store).await,
        Err(error) => Err(error),
    };
    if let Err(error) = noted {
        tracing::warn!("cannot record that {} is in use: {error}", config.url);
    }
}

/// Refuses while anything uses the store, since its pages would be missing from the next one.
/// Returns whether the host knew a store there.
pub(crate) async fn forget(host: &Host, store: &Store) -> Result<bool> {
    let mut candidates: Vec<(String, StoreConfig)> = Vec::new();
    for vm in host.vms.all() {
        if let Some(config) = vm.record().descent.store.filter(|_| !vm.has_ended()) {
            candidates.push((format!("the VM {}", vm.name), config));
        }
    }
    for pool in host.pools.all() {
        let spec = pool.spec();
        let kind = if spec.service.is_some() { "service" } else { "pool" };
        candidates
            .push((format!("the {kind} {}", pool.name), spec.recipe.snapshot.store().clone()));
    }
    let mut users = Vec::new();
    for (user, config) in candidates {
        let is_same = match host.stores.open(&config).await {
            Ok(own) => own.is_same_as(store),
            Err(_) => config.url == store.config().url,
        };
        if is_same {
            users.push(user);
        }
    }
    if !users.is_empty() {
        let (store, users) = (store.config().url.to_string(), users.join(", "));
        return Err(Error::StoreInUse { store, users });
    }
    Ok(host.stores.forget(store).await?)
}

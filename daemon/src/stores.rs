//! Makes this host forget which store it has found at a location.

use mvm_pools::Pools;
use mvm_runtime::Registry;
use mvm_store::{Store, Stores};

use crate::error::{Error, Result};

/// Refuses while a VM, a pool or a service uses the store, since their pages would be missing from the
/// next store there. Returns whether the host knew a store at that location.
pub(crate) async fn forget(
    store: &Store,
    stores: &Stores,
    registry: &Registry,
    pools: &Pools,
) -> Result<bool> {
    let mut candidates = Vec::new();
    for vm in registry.named() {
        let view = vm.view();
        let config = view.store().filter(|_| view.exit().is_none());
        candidates.extend(config.map(|config| (format!("the VM {}", vm.name()), config.clone())));
    }
    candidates.extend(pools.stores_in_use());
    let mut users = Vec::new();
    for (user, config) in candidates {
        let is_same = match stores.open(&config).await {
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
    Ok(stores.forget(store).await?)
}

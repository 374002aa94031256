use mvm_store::{IfTaken, StoreConfig, StoreUrl, Stores};
use mvm_vmm::MachineState;

use super::Host;

/// Saves snapshot `s` again as `other`, as a host with another CPU would have written it.
#[tokio::main(flavor = "current_thread")]
pub async fn forge(host: &Host, change: impl FnOnce(&mut MachineState)) {
    let config = StoreConfig::from(StoreUrl::Dir(host.path("home/store")));
    let store = Stores::new(host.path("cache")).open(&config).await.unwrap();
    let mut manifest = store.find(&"s".parse().unwrap()).await.unwrap().manifest;
    let mut state = MachineState::decode(&manifest.payload).unwrap();
    change(&mut state);
    manifest.payload = state.encode().into();
    let draft = store.draft("other".parse().unwrap(), IfTaken::Replace).await.unwrap();
    draft.publish(manifest, None).await.unwrap();
}

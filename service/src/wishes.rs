//! Carries out what a guest asks for itself, as far as its operator has allowed that.
//!
//! The guest chooses the moment and nothing else. Names, stores and limits come from its record.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mvm_agent::protocol::{Outcome, Request, Wish};
use mvm_store::{Labels, Progress};
use mvm_wire::Channel;
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::stopwatch::Stopwatch;
use crate::types::{CreateSnapshot, ForkVm, Instance};
use crate::vm::{Record, Vm};
use crate::{launch, snapshots};

/// Also keeps a guest that asks in vain from keeping the service busy.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

/// Does nothing for a VM that is allowed nothing.
pub(crate) fn listen(host: &Arc<Host>, vm: &Arc<Vm>) {
    let Instance { guest_snapshot, guest_forks, .. } = vm.record().instance;
    if guest_snapshot.is_none() && guest_forks.is_none() {
        return;
    }
    let (host, vm) = (host.clone(), vm.clone());
    tokio::spawn(async move {
        while !vm.has_ended() {
            if answer_next(&host, &vm).await.is_err() {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    });
}

async fn answer_next(host: &Arc<Host>, vm: &Arc<Vm>) -> Result<()> {
    let link = vm.link(&Request::Wishes).await?;
    let granted = match vm.heard(link.talk(Channel::answer).await).await? {
        Wish::Snapshot => snapshot(host, vm).await,
        Wish::Fork => fork(host, vm).await,
    };
    let outcome: Outcome = match &granted {
        Ok(detail) => Ok(detail.clone()),
        Err(Error::Guest(words)) => Err(words.clone()),
        // The host's paths and addresses are none of the guest's business.
        Err(error) => {
            tracing::warn!(vm = %vm.name, "a request from a guest failed: {error}");
            Err("it failed on the host, whose log has the cause".to_owned())
        }
    };
    // The guest closes the connection once it has read that.
    let _ = link.talk(move |agent| agent.call::<()>(&outcome)).await;
    granted.map(drop)
}

async fn snapshot(host: &Host, vm: &Vm) -> Result<String> {
    let Record { instance, descent, .. } = vm.record();
    let (Some(name), Some(store)) = (instance.guest_snapshot, descent.store) else {
        return Err(Error::Guest("this VM may not save itself".to_owned()));
    };
    let request = CreateSnapshot {
        vm: vm.name.clone(),
        name,
        stop: false,
        force: true,
        labels: Labels::default(),
    };
    let store = host.stores.open(&store).await?;
    Ok(snapshots::create(host, store, request, &Progress::default()).await?.id.to_string())
}

/// The child has the parent's outbound access and its end of life, and may not fork in turn.
async fn fork(host: &Arc<Host>, vm: &Vm) -> Result<String> {
    let Record { instance: own, expires, .. } = vm.record();
    let left = own.guest_forks.and_then(|allowed| allowed.checked_sub(1));
    let left = left.ok_or_else(|| Error::Guest("this VM has no fork left".to_owned()))?;
    // One that fails counts too, or a guest could have the host try without end.
    vm.update(|record| record.instance.guest_forks = Some(left))?;
    let ttl = expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
    let instance = Instance {
        net: own.net,
        allow: own.allow,
        ttl_ms: ttl.map(|ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX).max(1)),
        ready_timeout_ms: own.ready_timeout_ms,
        hook_timeout_ms: own.hook_timeout_ms,
        fault_timeout_ms: own.fault_timeout_ms,
        ..Instance::default()
    };
    let children =
        launch::fork(host, vm, ForkVm { instance, count: None }, Stopwatch::start()).await?;
    Ok(children.iter().map(|child| child.name.as_str()).collect())
}

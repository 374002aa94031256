//! Carries out the snapshots and forks that a guest asks for itself, as far as its operator allows.
//!
//! The guest chooses the moment and nothing else. Names, stores and limits come from its record.

use std::sync::Arc;
use std::time::Duration;

use mvm_agent::protocol::{GuestAction, Outcome, Request};
use mvm_api::{CreateSnapshot, ForkVm, Instance, Labels};
use mvm_store::Progress;
use mvm_wire::Channel;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::capture::Capturer;
use crate::error::{Error, Result};
use crate::guest::Agent;
use crate::launch::Launcher;
use crate::stopwatch::Stopwatch;
use crate::vm::Vm;
use crate::vmm::VmmProcess;

/// Delay after a failed request, so that a guest cannot keep the daemon busy by retrying.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Serves the requests of the guest in one VMM.
struct Listener {
    vm: Vm,
    vmm: VmmProcess,
    launcher: Arc<Launcher>,
    capturer: Arc<Capturer>,
}

/// Spawns a listener for each VM from `ready_vms`. A listener ends with its VMM. After a rollback the VM comes through `ready_vms` again.
pub async fn serve_guest_actions(
    mut ready_vms: mpsc::UnboundedReceiver<Vm>,
    launcher: Arc<Launcher>,
    capturer: Arc<Capturer>,
) {
    while let Some(vm) = ready_vms.recv().await {
        if let Some(vmm) = vm.view().state.vmm().cloned() {
            let (launcher, capturer) = (launcher.clone(), capturer.clone());
            tokio::spawn(Listener { vm, vmm, launcher, capturer }.run());
        }
    }
}

impl Listener {
    async fn run(self) {
        while self.vmm.exit().is_none() {
            if self.serve_next().await.is_err() {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn serve_next(&self) -> Result<()> {
        let connection = Agent::new(self.vmm.clone()).connect(&Request::NextAction).await?;
        let result = match connection.run(Channel::answer).await? {
            GuestAction::Snapshot => self.snapshot().await,
            GuestAction::Fork => self.fork().await,
        };
        let outcome: Outcome = match &result {
            Ok(detail) => Ok(detail.clone()),
            Err(Error::Guest(message)) => Err(message.clone()),
            // The guest must not learn the host's paths and addresses.
            Err(error) => {
                tracing::warn!(vm = %self.vm.name(), "a request from a guest failed: {error}");
                Err("it failed on the host, whose log has the cause".to_owned())
            }
        };
        // The guest closes the connection once it has read the outcome.
        let _ = connection.run_raw(move |agent| agent.call::<()>(&outcome)).await;
        result.map(drop)
    }

    /// Returns the snapshot's id.
    async fn snapshot(&self) -> Result<String> {
        let view = self.vm.view();
        let (Some(name), Some(store)) = (view.record.instance.guest_snapshot.clone(), view.store())
        else {
            return Err(Error::Guest("this VM may not save itself".to_owned()));
        };
        let (vm, labels) = (view.name.clone(), Labels::default());
        let request = CreateSnapshot { vm, name, stop: false, force: true, labels };
        let store = self.capturer.stores.open(store).await?;
        let created =
            self.capturer.snapshot(&self.vm, store, request, &Progress::default()).await?;
        Ok(created.id.to_string())
    }

    /// Returns the child's name. The child has the parent's outbound access and ends when the parent's
    /// time to live does. It may not fork in turn.
    async fn fork(&self) -> Result<String> {
        let record = self.vm.view().record;
        let own = &record.instance;
        let left = own.guest_forks.and_then(|allowed| allowed.checked_sub(1));
        let left = left.ok_or_else(|| Error::Guest("this VM has no fork left".to_owned()))?;
        // A fork that fails counts too, or a guest could have the host try without end.
        self.vm
            .edit_record(&self.vmm, move |record| record.instance.guest_forks = Some(left))
            .await?;
        let ttl_ms =
            record.remaining_ttl().map(|ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX));
        let instance = Instance {
            net: own.net,
            allow: own.allow.clone(),
            deny: own.deny.clone(),
            secrets: own.secrets.clone(),
            ttl_ms: ttl_ms.map(|millis| millis.max(1)),
            ready_timeout_ms: own.ready_timeout_ms,
            hook_timeout_ms: own.hook_timeout_ms,
            fault_timeout_ms: own.fault_timeout_ms,
            ..Instance::default()
        };
        let request = ForkVm { instance, count: None };
        let children = self.launcher.fork(&self.vm, request, Stopwatch::start()).await?;
        Ok(children.iter().map(|child| child.name.as_str()).collect())
    }
}

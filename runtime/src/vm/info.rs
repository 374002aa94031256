//! What the API shows of a VM.

use std::time::Duration;

use mvm_api::{DiskInfo, PagingInfo, VmInfo, VmState, timestamp};
use mvm_snapshotter::Layout;
use mvm_uffd_handler::Counters;
use mvm_vmm::{Activity, PAGE_SIZE, Protection, Status};
use mvm_wire::ExitRecord;

use super::update::describe_limits;
use super::{PauseReason, State, VmView};
use crate::error::Result;
use crate::network;
use crate::pager::PagerReport;

/// Why a fork is stalled whose holder process gives it no page.
const WAITING_FOR_PARENT: &str = "waiting for a page of its parent's memory";
/// How long `ps` waits for a VMM before it shows the VM as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const LOW_MEMORY: &str =
    "the host is short of memory; it goes on once other VMs are stopped or memory is freed";

impl VmView {
    /// Describes the VM. It does not wait for the owner task. It asks the VMM for its limits, so a VMM
    /// that hangs shows as stalled. `report` is needed for a VM that has a store.
    pub async fn info(&self, report: Option<&PagerReport>) -> VmInfo {
        let status = self.vmm_status().await;
        let (record, source, exit) = (&self.record, &self.record.source, self.exit());
        let is_asleep = self.is_asleep();
        let report = report.filter(|_| source.store.is_some() && self.has_process());
        let (state, stall_reason) = match &exit {
            Some(exit) if exit.outcome.is_ok() => (VmState::Exited, None),
            Some(_) => (VmState::Failed, None),
            None if is_asleep => (VmState::Asleep, None),
            None => self.live_state(&status, report.and_then(|it| it.stall(record.pid))),
        };
        let (status, counters) = (status.ok(), *self.counters.lock());
        let Counters { faults, fetched_bytes, store_requests, .. } = counters;
        let handler_pid = report.and_then(|report| report.handler_pid);
        let paging = PagingInfo { handler_pid, faults, fetched_bytes, store_requests };
        VmInfo {
            name: self.name.clone(),
            state,
            pid: if is_asleep { 0 } else { record.pid },
            volumes: source.volumes.iter().map(|volume| volume.mount.clone()).collect(),
            sleep_after_ms: record.instance.sleep_after_ms,
            restart: record.instance.restart,
            restarts: record.restarts,
            ports: if exit.is_none() { record.instance.ports.clone() } else { Vec::new() },
            labels: record.instance.labels.clone(),
            outbound: network::describe_rules(&record.instance),
            health: self.state.vmm().filter(|_| exit.is_none()).and_then(|vmm| vmm.health()),
            cpus: source.layout.config.cpus(),
            memory_bytes: source.layout.config.memory_bytes(),
            disks: disk_infos(&source.layout),
            protections: record.confinement.protections.iter().map(Protection::to_string).collect(),
            limits: describe_limits(status.as_ref().map_or(&source.boot.limits, |it| &it.limits)),
            balloon_bytes: status.and_then(|it| Some(u64::from(it.balloon?) * PAGE_SIZE as u64)),
            created: timestamp(record.created),
            expires: record.expires.map(timestamp),
            image: source.image.clone(),
            forked_from: source.forked_from.clone(),
            service: record.managed_by.clone(),
            stall_reason,
            exit_code: exit.as_ref().map(ExitRecord::code),
            exit_reason: exit.map(|exit| exit.reason),
            origin: source.origin.clone(),
            paging: source.store.is_some().then_some(paging),
        }
    }

    async fn vmm_status(&self) -> Result<Status> {
        self.vmm()?.call("reach", |vmm| vmm.with_timeout(STATUS_TIMEOUT).status()).await
    }

    /// The state of a VM whose process lives, and why it is stalled if it is. `page_stall` is why the
    /// page handler keeps it waiting, if it does.
    fn live_state(
        &self,
        status: &Result<Status>,
        page_stall: Option<String>,
    ) -> (VmState, Option<String>) {
        let stalled = |reason: String| (VmState::Stalled, Some(reason));
        let Status { activity, is_stalled_on_parent, .. } = *match status {
            Ok(status) => status,
            Err(error) => return stalled(error.to_string()),
        };
        // The VMM's answer is newer than this view, and must not be mixed with the view's other fields.
        let pause_reason = match self.state {
            State::Unknown(_) => {
                (activity == Activity::Paused).then(|| self.recorded_pause_reason())
            }
            _ => self.state.pause_reason(),
        };
        match (pause_reason, page_stall) {
            (Some(PauseReason::LowMemory), _) => stalled(LOW_MEMORY.to_owned()),
            (Some(PauseReason::Requested), _) => (VmState::Paused, None),
            (None, Some(reason)) => stalled(reason),
            (None, None) if is_stalled_on_parent => stalled(WAITING_FOR_PARENT.to_owned()),
            (None, None) if activity == Activity::Frozen => {
                stalled("it is being captured".to_owned())
            }
            (None, None) => (VmState::Running, None),
        }
    }
}

/// The API's description of each disk in a layout.
pub fn disk_infos(layout: &Layout) -> Vec<DiskInfo> {
    let info = |(shape, _): &(mvm_vmm::DiskShape, _)| DiskInfo {
        size_bytes: shape.bytes(),
        read_only: shape.read_only,
    };
    layout.disks.iter().map(info).collect()
}

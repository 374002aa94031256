//! What the API shows of a VM.

use std::time::Duration;

use mvm_snapshotter::Layout;
use mvm_uffd_handler::Counters;
use mvm_vmm::{Activity, PAGE_SIZE};
use mvm_wire::ExitRecord;

use super::{Descent, Vm};
use crate::pager::Report;
use crate::types::{self, DiskInfo, Limits, PagingInfo, VmInfo, VmState};

/// How long `ps` waits for a VMM before it shows it as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const LOW_MEMORY: &str =
    "the host is short of memory; it goes on once other VMs are stopped or memory is freed";

impl Vm {
    /// `report` is needed for a paged VM.
    pub async fn info(&self, report: Option<&Report>) -> VmInfo {
        let status = self.call("reach", |vmm| vmm.with_timeout(STATUS_TIMEOUT).status()).await;
        let limits = status.as_ref().map(|it| Limits::of(&it.limits)).unwrap_or_default();
        let balloon = status.as_ref().ok().and_then(|it| it.balloon);
        let activity = status.map(|it| it.activity);
        let (record, exit) = (self.record(), self.exit.borrow().clone());
        let Descent { layout, store, image, origin, forked_from, .. } = record.descent;
        let report = report.filter(|_| store.is_some() && exit.is_none());
        let (state, stall_reason) =
            match (&exit, activity, report.and_then(|r| r.stall(record.pid))) {
                (Some(exit), ..) if exit.status.is_some() => (VmState::Exited, None),
                (Some(_), ..) => (VmState::Failed, None),
                (None, Err(error), _) => (VmState::Stalled, Some(error.to_string())),
                (None, Ok(Activity::Paused), _) if self.is_paused_for_memory() => {
                    (VmState::Stalled, Some(LOW_MEMORY.to_owned()))
                }
                (None, Ok(Activity::Paused), _) => (VmState::Paused, None),
                (None, Ok(_), Some(stall)) => (VmState::Stalled, Some(stall)),
                (None, Ok(Activity::Frozen), None) => {
                    (VmState::Stalled, Some("it is being captured".to_owned()))
                }
                (None, Ok(Activity::Running), None) => (VmState::Running, None),
            };
        let Counters { faults, fetched_bytes, store_requests, .. } = *self.counters.lock();
        let handler_pid = report.and_then(|report| report.handler_pid);
        VmInfo {
            name: self.name.clone(),
            state,
            pid: record.pid,
            ports: if exit.is_none() { record.instance.ports } else { Vec::new() },
            cpus: layout.config.cpus(),
            memory_bytes: layout.config.memory_bytes(),
            disks: disk_infos(&layout),
            protections: record.confinement.protections,
            limits,
            balloon_bytes: balloon.map(|pages| u64::from(pages) * PAGE_SIZE as u64),
            created: types::timestamp(record.created),
            expires: record.expires.map(types::timestamp),
            image,
            forked_from,
            service: record.service,
            stall_reason,
            exit_code: exit.as_ref().map(ExitRecord::code),
            exit_reason: exit.map(|exit| exit.reason),
            origin,
            paging: store.map(|_| PagingInfo {
                handler_pid,
                faults,
                fetched_bytes,
                store_requests,
            }),
        }
    }
}

pub(crate) fn disk_infos(layout: &Layout) -> Vec<DiskInfo> {
    let info = |(shape, _): &(mvm_vmm::DiskShape, _)| DiskInfo {
        size_bytes: shape.bytes(),
        read_only: shape.read_only,
    };
    layout.disks.iter().map(info).collect()
}

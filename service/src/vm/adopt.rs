//! Takes over the VMs that an earlier service left.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mvm_store::Name;
use mvm_vmm::Vmm;
use mvm_wire::{ExitRecord, Process};
use tokio::task::spawn_blocking;

use super::{Live, Record, Vm, VmDir, Watched};
use crate::error::{Error, Result};
use crate::host::Host;

/// No request is answered until every VMM has, or has had this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn adopt_all(host: &Host) -> Result<()> {
    let folder = host.home.vms();
    let entries = fs::read_dir(&folder).map_err(Error::file("list", &folder))?;
    let names = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    join_all(names.map(|name| adopt(host, name))).await.into_iter().collect()
}

async fn adopt(host: &Host, name: Name) -> Result<()> {
    let reservation = host.vms.reserve(name.clone())?;
    let dir = reservation.dir.clone();
    // Without a record, the VMM was never told to start, and has exited by itself.
    let Ok(record) = dir.read_record() else { return Ok(()) };
    let counters = Arc::default();
    let mut live = None;
    if let Some(process) = find_process(&dir, &record) {
        let process = Arc::new(Watched::new(record.pid, process)?);
        let mut paged = None;
        if let Some(origin) = &record.origin {
            let vmm = Vmm::new(dir.socket()).with_timeout(ANSWER_TIMEOUT);
            let memory = spawn_blocking(move || vmm.lazy_memory()).await?;
            let memory =
                memory.map_err(|cause| Error::Vmm { action: "adopt", name: name.clone(), cause });
            match memory.and_then(|memory| dir.attachment(record.pid, origin, memory)) {
                Ok(attachment) => paged = Some(host.pager.enrol(attachment, Arc::clone(&counters))),
                // No later handler could serve it, and it would hang at a fault without a word.
                Err(error) => {
                    dir.note_exit(&ExitRecord::failure(error.to_string()));
                    process.kill().await;
                }
            }
        }
        live = Some(Live { process, paged });
    }
    reservation.fill(Vm::new(name, dir, record, counters, live)).map(drop)
}

/// The pid alone may be another process's by now. But only the VMM holds its control socket, so
/// if that still accepts after the pid was opened, the pid was the VMM's.
fn find_process(dir: &VmDir, record: &Record) -> Option<Process> {
    let process = Process::open(record.pid).ok()?;
    mvm_wire::connect(&dir.socket()).ok().map(|_| process)
}

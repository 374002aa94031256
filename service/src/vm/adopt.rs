//! Takes over the VMs that an earlier service left.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mvm_store::Name;
use mvm_wire::Process;
use tokio::time::{sleep, timeout};

use super::record_file::{self, Format};
use super::{Record, Registry, Vm, VmDir, Watched};
use crate::Config;
use crate::error::{Error, Result};
use crate::host::Host;

/// No request is answered until every VM is with the page handler again, or has had this long.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
/// Delay before a VM is adopted again, after this service lacked descriptors or memory for it.
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Also starts the memory guard, which resumes the VMs that an earlier one has left paused.
pub(crate) async fn adopt_all(host: &Arc<Host>) -> Result<()> {
    let mut adoptions = Vec::new();
    for (registry, folder) in
        [(&host.vms, host.home.vms()), (&host.backstage, host.home.backstage())]
    {
        for entry in fs::read_dir(&folder).map_err(Error::file("list", &folder))?.flatten() {
            let name = entry.file_name().to_str().and_then(|name| name.parse().ok());
            adoptions.extend(name.map(|name| adopt(host, registry, name)));
        }
    }
    let adopted = join_all(adoptions).await;
    let host = host.clone();
    tokio::spawn(async move { crate::memory::guard(&host).await });
    adopted.into_iter().collect()
}

async fn adopt(host: &Arc<Host>, registry: &Arc<Registry>, name: Name) -> Result<()> {
    let reservation = registry.reserve(name.clone())?;
    let dir = reservation.dir.clone();
    let record = match dir.read_record() {
        Ok((record, Format::Current)) => record,
        Ok((record, Format::FirstRelease)) => upgrade(host, &dir, record),
        Err(error)
            if error.kind() != ErrorKind::NotFound && mvm_wire::connect(&dir.socket()).is_ok() =>
        {
            tracing::error!(
                "leaving the VM {name} alone, since its record cannot be read: {error}"
            );
            reservation.abandon();
            return Ok(());
        }
        // Without a record, the VMM was never told to start, and has exited by itself.
        Err(_) => return Ok(()),
    };
    let process = find_process(&dir, &record).map(|process| Watched::new(record.pid, process));
    let process = process.transpose()?.map(Arc::new);
    process
        .iter()
        .for_each(|vmm| host.ledger.note(vmm, record.descent.layout.config.memory_bytes()));
    if let (Some(store), true) = (&record.descent.store, process.is_some()) {
        crate::store_users::note_adopted(host, store).await;
    }
    let vm = reservation.fill(record.clone(), Arc::default(), process)?;
    let is_backstage = Arc::ptr_eq(registry, &host.backstage);
    if is_backstage && record.pool.is_none() {
        vm.stop().await;
    } else if record.is_starting || (record.pool.is_some() && !is_backstage) {
        vm.kill("the service ended while it was starting").await;
    } else if record.descent.store.is_none() {
        crate::launch::adopt_network(&vm);
    } else {
        crate::launch::adopt_network(&vm);
        crate::wishes::listen(host, &vm);
        // A VMM that is slow to answer is waited for behind the scenes.
        let _ = timeout(ATTACH_TIMEOUT, tokio::spawn(attach(host.clone(), vm))).await;
    }
    Ok(())
}

/// Rewrites a record of the first release in the current format, which also encrypts its secrets.
fn upgrade(host: &Host, dir: &VmDir, mut record: Record) -> Record {
    let configured = Config::load(&host.home).ok().and_then(|config| config.fault_timeout);
    record_file::upgrade(&mut record, configured);
    // The old file is still there, for the next service to try again.
    dir.write_record(&record).unwrap_or_else(|error| tracing::warn!("{error}"));
    record
}

async fn attach(host: Arc<Host>, vm: Arc<Vm>) {
    let attachment = loop {
        let memory = vm.call("adopt", |vmm| vmm.lazy_memory()).await;
        match memory.and_then(|memory| vm.dir.attachment(&vm.record(), memory)) {
            Err(error) if is_transient(&error) && !vm.has_ended() => sleep(RETRY_DELAY).await,
            other => break other,
        }
    };
    match attachment {
        Ok(attachment) => {
            let paged =
                attachment.map(|attachment| host.pager.enrol(attachment, vm.counters.clone()));
            vm.keep_while_live(paged.clone());
            if let Some(paged) = paged {
                host.pager.hand_over(paged).await;
            }
        }
        // No later handler could serve it, and it would hang at a fault without a word.
        Err(error) => vm.kill(&error.to_string()).await,
    }
}

/// Whether the cause is a slow VMM or the state of this host, and so no reason to end the VM.
fn is_transient(error: &Error) -> bool {
    match error {
        Error::Vmm { cause, .. } => {
            matches!(cause, mvm_wire::Error::TimedOut) || cause.is_shortage()
        }
        Error::File { .. } | Error::System { .. } => true,
        _ => false,
    }
}

/// The pid alone may be another process's by now. But only the VMM holds its control socket, so
/// if that still accepts after the pid was opened, the pid was the VMM's.
fn find_process(dir: &VmDir, record: &Record) -> Option<Process> {
    let process = Process::open(record.pid).ok()?;
    mvm_wire::connect(&dir.socket()).ok().map(|_| process)
}

//! Takes over the VMs that an earlier daemon has left, from their folders.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use mvm_api::Name;
use mvm_store::{StoreConfig, Stores};
use mvm_wire::{Fd, Process};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::launch::Launcher;
use crate::network::ports;
use crate::pager::{self, Pager};
use crate::process::AsyncProcess;
use crate::record::Record;
use crate::record::file::{self as record_file, Format};
use crate::vm::{ASLEEP, Place, Readiness, Reservation, State, VmView, spawn_owner};
use crate::vmm::{Marker, VmDir, VmmProcess};

/// How long adoption waits for a VM to be with the page handler again. The daemon answers no request
/// before that. A VM that takes longer is attached in the background.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
/// How many VMs are adopted at once. It bounds the memory that thousands of sleeping VMs take.
const PARALLEL_ADOPTIONS: usize = 1024;
/// Delay before a VM is attached again, after this daemon lacked descriptors or memory for it.
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Gives each VM in the registry's folders an owner task. Unnamed VMs are stopped unless they are on
/// standby. A VM that was still starting is ended, and stays listed as failed.
pub async fn adopt_all(launcher: &Arc<Launcher>) -> Result<()> {
    let (folders, mut adoptions) = (launcher.registry.folders(), Vec::new());
    for (folder, place) in
        [(&folders.named, Place::Named as fn(_) -> _), (&folders.unnamed, Place::Unnamed)]
    {
        for entry in fs::read_dir(folder).map_err(Error::file("list", folder))?.flatten() {
            if let Some(name) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                adoptions.push(launcher.registry.reserve(place(name))?);
            }
        }
    }
    let adopt = |place| adopt(launcher, place);
    stream::iter(adoptions).map(adopt).buffer_unordered(PARALLEL_ADOPTIONS).try_collect().await
}

/// Records that this host uses a store, in case nothing says so yet: 0.1.0 kept no such record. Without
/// it, a new store could be made at that location while the real one is unmounted.
pub async fn note_store_in_use(stores: &Stores, config: &StoreConfig) {
    let noted = async { stores.note_in_use(&stores.open(config).await?).await };
    if let Err(error) = noted.await {
        tracing::warn!("cannot record that {} is in use: {error}", config.url);
    }
}

async fn adopt(launcher: &Arc<Launcher>, place: Reservation) -> Result<()> {
    let (name, dir) = (place.name().clone(), Arc::new(VmDir::open(place.path())?));
    let record = match dir.read_record(place.record_key()) {
        Ok((record, Format::Current)) => record,
        Ok((mut record, Format::V1)) => {
            let configured = launcher.settings.load().ok().and_then(|it| it.fault_timeout);
            record_file::upgrade(&mut record, configured);
            // This also encrypts its secrets. If it fails, the next daemon tries again.
            dir.write_record(&record, place.record_key()).unwrap_or_else(|e| tracing::warn!("{e}"));
            record
        }
        // A named VM may be asleep, or have files.
        Err(error)
            if error.kind() != ErrorKind::NotFound
                && (is_listening(&dir) || place.is_named() && dir.has_record()) =>
        {
            tracing::error!(
                "leaving the VM {name} alone, since its record cannot be read: {error}"
            );
            place.leave_alone();
            return Ok(());
        }
        // Without a record, the VMM was never detached, and has exited by itself.
        Err(_) => {
            dir.remove();
            return Ok(());
        }
    };

    // A named VM with a standby label was in the middle of being taken.
    let was_starting = place.is_named() && (record.is_starting || record.standby_group.is_some());
    let is_left_over = !place.is_named() && record.standby_group.is_none();
    let state = match find_process(&dir, &record)? {
        process if record.sleep.is_some() => {
            if let Some(process) = process {
                VmmProcess::new(name.clone(), process, dir.clone()).kill(ASLEEP).await;
            }
            // A folder that a wake has left over must not take the ports of the VM that is awake.
            State::Asleep(if is_left_over { Arc::default() } else { listen_again(&name, &record) })
        }
        None => State::Ended(dir.exit_record(None)),
        Some(process) => {
            let vmm = VmmProcess::new(name.clone(), process, dir.clone());
            match was_starting {
                true => State::Ended(vmm.kill("the daemon ended while it was starting").await),
                false => State::Unknown(vmm),
            }
        }
    };
    let (record, counters) = (Arc::new(record), Arc::default());
    let view = VmView { name, state, readiness: Readiness::Ready, record, dir, counters };
    let vm = spawn_owner(place, view.clone())?;
    if is_left_over {
        vm.stop().await;
        return Ok(());
    }
    let Some(vmm) = view.state.vmm().cloned() else { return Ok(()) };
    launcher.ledger.add_running(vmm.process(), view.record.source.layout.config.memory_bytes());
    // This comes before the rest of a wake, which clears its marker.
    let is_paused_by_daemon =
        [Marker::FallingAsleep, Marker::Waking].iter().any(|&it| view.dir.has_marker(it));
    if is_paused_by_daemon && timeout(ATTACH_TIMEOUT, vm.resume()).await.is_ok_and(|it| it.is_ok())
    {
        view.dir.set_marker(Marker::FallingAsleep, false);
    }
    // A guest that is paused or stalled must not hold the daemon up.
    if let Some(network) = view.dir.unfinished_wake() {
        let warn = |error| tracing::warn!("cannot finish a wake: {error}");
        tokio::spawn(launcher.clone().resume_wake(vm.clone(), network).unwrap_or_else(warn));
    } else {
        tokio::spawn(republish_ports(vmm.clone(), view.record.clone()));
        launcher.listen_for_guest_actions(&vm);
    }
    if let Some(store) = view.store() {
        note_store_in_use(&launcher.stores, store).await;
        let _ =
            timeout(ATTACH_TIMEOUT, tokio::spawn(attach(launcher.pager.clone(), vmm, view))).await;
    }
    Ok(())
}

/// Opens the ports of a sleeping VM, and leaves out those that another program has taken. Each wake
/// tries to open the missing ones, and fails while it cannot.
fn listen_again(vm: &Name, record: &Record) -> Arc<[Fd]> {
    let warn = |error: &Error| tracing::warn!(%vm, "no client can wake it: {error}");
    let listen = |&port| ports::listen(port).inspect_err(warn).ok().map(|(_, listener)| listener);
    record.instance.ports.iter().filter_map(listen).collect()
}

async fn republish_ports(vmm: VmmProcess, record: Arc<Record>) {
    if let Err(error) = ports::republish_remote(&vmm, record.instance.ports.clone()).await {
        tracing::error!(vm = %vmm.name, "cannot publish its ports anew: {error}");
    }
}

/// Has the page handler serve an adopted VM.
async fn attach(pager: Arc<Pager>, vmm: VmmProcess, view: VmView) {
    let attachment = loop {
        let memory = vmm.call("adopt", |vmm| vmm.lazy_memory()).await;
        let Record { source, fault_timeout, .. } = &*view.record;
        match memory.and_then(|memory| pager::attachment(&vmm, source, *fault_timeout, memory)) {
            Err(error) if is_transient(&error) && vmm.exit().is_none() => sleep(RETRY_DELAY).await,
            other => break other,
        }
    };
    match attachment {
        Ok(None) => {}
        Ok(Some(attachment)) => {
            let paged = pager.register(attachment, view.counters);
            vmm.keep_until_exit(paged.clone());
            pager.hand_over(paged).await;
        }
        // No later handler could serve it, and it would hang at its next fault with no explanation.
        Err(error) => drop(vmm.kill(&error.to_string()).await),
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

/// Opens the VMM's process, if it still runs. The pid alone may be another process's by now. But only
/// the VMM holds its control socket, so if that accepts after the pid was opened, the pid was the VMM's.
fn find_process(dir: &VmDir, record: &Record) -> Result<Option<AsyncProcess>> {
    let process = Process::open(record.pid).ok().filter(|_| is_listening(dir));
    process.map(|process| AsyncProcess::new(record.pid, process)).transpose()
}

fn is_listening(dir: &VmDir) -> bool {
    mvm_wire::connect(&dir.socket()).is_ok()
}

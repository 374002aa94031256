//! Saves a running VM to a store: as a snapshot, or its files as an image.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvm_agent::protocol::Request as AgentRequest;
use mvm_api::{
    CommitImage, CreateSnapshot, EventAction, ExportImage, Name, SnapshotCreated, millis,
};
use mvm_image::{Imported, TarImport, Target};
use mvm_snapshotter::{Lineage, Prepared, Request};
use mvm_store::{IfTaken, MapReader, Progress, Snapshot, Store, Stores};
use mvm_vmm::{Capture, CaptureRequest, Captured};
use mvm_wire::{Channel, stream};
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::guest::QuiesceGuard;
use crate::observer::Observer;
use crate::record::VmSource;
use crate::stopwatch::Stopwatch;
use crate::store_writes::StoreWrites;
use crate::vm::{CaptureLock, Registry, Vm, VmView};

/// Takes snapshots of VMs, and makes images of their files.
pub struct Capturer {
    pub stores: Arc<Stores>,
    pub writes: Arc<StoreWrites>,
    pub observer: Arc<dyn Observer>,
    pub registry: Arc<Registry>,
    /// The folder for temporary files.
    pub scratch: PathBuf,
}

impl Capturer {
    /// Snapshots `vm`, which `request` names. On failure the VM goes on as it was, and the store has no
    /// new name.
    pub async fn snapshot(
        &self,
        vm: &Vm,
        store: Store,
        request: CreateSnapshot,
        progress: &Progress,
    ) -> Result<SnapshotCreated> {
        let _in_use = vm.keep_in_use();
        let (CreateSnapshot { name, stop, force, labels, .. }, view) = (request, vm.awake().await?);
        let (mut watch, _writing) = (Stopwatch::start(), self.writes.begin().await);
        let labels = labels.0.try_into()?;
        check_key(&view, &store)?;
        let (vmm, layout) = (view.vmm()?, &view.record.source.layout);
        let lineage = self.lineage(&view.record.source, &store).await?;
        let disks =
            self.registry.disks(&view.dir, &view.record.source).map_err(|e| vmm.ended_or(e))?;
        let overlays = disks.new_overlays().map_err(|e| vmm.ended_or(e))?;
        let request = Request { name, labels, if_taken: if_taken(force), is_last: stop };
        let loaded = vmm.call("capture", |vmm| vmm.lazy_memory()).await?;
        let prepared = Prepared::new(lineage, loaded, &store, request, progress).await?;
        let request = prepared.capture_request(overlays);
        watch.lap("prepare");

        let (captured, ActiveCapture { capture, lock, _quiesced }) =
            capture_machine(vm, &view, request, &mut watch).await?;
        // A VM that is to be stopped stays frozen and locked, so that no pause or other capture
        // comes between.
        let _lock = stop.then_some(lock);
        watch.lap("unseal");

        let (pause, captured_bytes, storing) =
            (captured.pause, captured.pages.bytes(), Instant::now());
        let published = prepared.store(captured, progress).await?;
        let pause = pause + if stop { storing.elapsed() } else { Duration::ZERO };
        watch.lap("store");

        let Snapshot { name, manifest } = published.snapshot;
        let id = manifest.id();
        self.registry.events().emit_vm(
            EventAction::Snapshot,
            &vm.view(),
            &[("saved_as", name.to_string())],
        );
        if stop {
            vm.stop_unless_replaced(&view).await;
        } else if spawn_blocking(move || capture.keep(&id.to_string())).await?.is_ok() {
            // The VMM has kept the capture, so the next snapshot can store only the changes.
            match vm.edit_record(vmm, move |record| record.source.parent = Some(id)).await {
                Ok(()) | Err(Error::VmEnded { .. }) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        disks.prune_later();
        watch.lap("finish");
        let created = SnapshotCreated {
            name,
            id,
            pause_ms: millis(pause),
            total_ms: watch.total_ms(),
            memory_bytes: layout.config.memory_bytes(),
            stored_bytes: published.stored_bytes,
            captured_bytes,
            phases: watch.phases,
        };
        self.observer.snapshot_created(&created);
        Ok(created)
    }

    /// Makes an image of a VM's files, or of those that a command in it exports. `vm` has the files of
    /// the VM `owner`.
    pub async fn commit(
        &self,
        (vm, owner): (&Vm, &Name),
        store: &Store,
        request: CommitImage,
        progress: Arc<Progress>,
    ) -> Result<Imported> {
        let _in_use = vm.keep_in_use();
        let (agent, view) = vm.agent_and_view().await?;
        let _writing = self.writes.begin().await;
        check_key(&view, store)?;

        // In the VM's own store, the new image shares the chunks of the images that the VM has.
        let is_own_store = match view.store() {
            Some(own) => self.stores.open(own).await.is_ok_and(|own| own.is_same_as(store)),
            None => false,
        };
        let disks = view.record.source.layout.disks.iter().enumerate();
        let images = disks.filter(|(number, (disk, _))| {
            is_own_store && (*number == 0 || disk.read_only && request.export.is_some())
        });
        let maps = images.filter_map(|(_, (_, map))| map.clone());
        let relatives = maps.map(|map| MapReader::new(store.clone(), map)).collect();
        let (name, if_taken) = (request.name, if_taken(request.force));
        let target = Target { store, name, if_taken, scratch: &self.scratch, progress };
        let previous = request.export.as_ref().and_then(|export| export.previous.as_ref());
        let import = TarImport::begin(relatives, previous, target).await?;

        // The guest waits from here until its tar has been read, which never waits for the store.
        let (connection, config, source) = match request.export {
            Some(ExportImage { command, config, source, .. }) => {
                let config = mvm_image::parse_run_config(config.into())?;
                (agent.start_command(command).await?, config, source)
            }
            None => {
                let connection = agent.connect(&AgentRequest::Export).await?;
                let config: String = connection.run(Channel::answer).await?;
                let lost = |_| Error::Guest("the agent has lost the image's settings".to_owned());
                (
                    connection,
                    serde_json::from_str(&config).map_err(lost)?,
                    format!("the VM {owner}"),
                )
            }
        };
        match import.finish(stream::Reader::new(connection.stream()?), config, source).await {
            Ok(image) => Ok(image),
            // The tar is also cut off if the VM ends, and then that is the better error.
            Err(error) => Err(agent.check_alive().await.err().unwrap_or(error.into())),
        }
    }

    async fn lineage(&self, source: &VmSource, target: &Store) -> Result<Lineage> {
        let own = match &source.store {
            Some(config) => Some(self.stores.open(config).await?),
            None => None,
        };
        Ok(Lineage {
            layout: source.layout.clone(),
            // In the same store the caller's credentials serve too, and they may be newer.
            source: own.filter(|own| !own.is_same_as(target)).unwrap_or(target.clone()),
            origin: source.snapshot_id(),
            parent: source.parent,
            family: source.family,
        })
    }
}

/// A capture whose pages can still be read. If it was made with `hold`, the VM is frozen until this is
/// dropped.
pub(crate) struct ActiveCapture {
    capture: Capture,
    _quiesced: QuiesceGuard,
    lock: CaptureLock,
}

/// Quiesces the guest and captures its machine. Without `hold`, the guest then goes on.
pub(crate) async fn capture_machine(
    vm: &Vm,
    view: &VmView,
    request: CaptureRequest,
    watch: &mut Stopwatch,
) -> Result<(Captured, ActiveCapture)> {
    let (vmm, layout, is_held) = (view.vmm()?, &view.record.source.layout, request.hold);
    let mut lock = vm.lock_for_capture(vmm).await?;
    let capture = async {
        if layout.has_agent {
            // This shortens the time for which the guest's processes are frozen. If it fails, as it
            // does in a VMM of 0.1.0, the capture does the same work.
            let _ = vmm.call("capture", |vmm| vmm.prepare_capture()).await;
        }
        let quiesced = QuiesceGuard::new(vmm, &view.record).await?;
        // The API calls quiescing the guest "seal", and letting it go on "unseal".
        watch.lap("seal");
        let began = Instant::now();
        let (mut captured, capture) = vmm.call("capture", |vmm| vmm.capture(request)).await?;
        if layout.has_agent {
            // The guest's processes were frozen for the whole call.
            captured.pause = began.elapsed();
        }
        watch.lap("capture");
        if !is_held {
            quiesced.resume_guest().await?;
        }
        Ok((captured, capture, quiesced))
    };
    let (captured, capture, _quiesced) = lock.run(layout.has_agent, capture).await?;
    Ok((captured, ActiveCapture { capture, _quiesced, lock }))
}

/// Refuses to store a VM without a key if its pages came from the store encrypted.
fn check_key(vm: &VmView, store: &Store) -> Result<()> {
    if vm.record.source.layout.is_encrypted() && !store.config().key.is_some() {
        return Err(mvm_store::Error::NeedsKey { what: format!("the VM {}", vm.name) }.into());
    }
    Ok(())
}

/// What a request's `force` field means to the store.
pub fn if_taken(force: bool) -> IfTaken {
    if force { IfTaken::Replace } else { IfTaken::Refuse }
}

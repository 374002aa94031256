//! Records a snapshot's working set: the pages that a clone touches while it answers one request.

use std::sync::Arc;

use mvm_api::{Name, Origin, RecordSnapshot, SnapshotRecorded, WorkingSetInfo};
use mvm_snapshotter::Recorded;
use mvm_store::{Progress, Store};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::CaptureRequest;

use super::Launcher;
use super::instance::InstanceSettings;
use super::start::{MachineSource, Start};
use crate::error::{Error, Result};
use crate::guest::CheckedRequest;
use crate::stopwatch::Stopwatch;

impl Launcher {
    /// Records on an unnamed clone, which is stopped afterwards. On failure the snapshot keeps the
    /// working set that it had.
    pub async fn record_working_set(
        &self,
        store: Store,
        reference: &Name,
        request: RecordSnapshot,
        progress: Arc<Progress>,
    ) -> Result<SnapshotRecorded> {
        if request.instance.name.is_some() {
            return Err(Error::Invalid("the clone is thrown away, so it takes no name".to_owned()));
        }
        let (mut watch, host) = (Stopwatch::start(), self.settings.load()?);
        let snapshot = self.find_restorable(store.clone(), reference, &host).await?;
        let (layout, Origin { snapshot: name, snapshot_id: id }) =
            (snapshot.plan.layout.clone(), snapshot.origin.clone());
        let sample = CheckedRequest::new(&request.request, request.timeout_ms, layout.has_agent)?;
        let mut settings = InstanceSettings::new(request.instance, 1, layout.has_agent, host)?;
        // Each page costs this clone a fault, so it gets ready more slowly than any other.
        settings.ready_timeout = settings.ready_timeout.max(sample.timeout);

        let template = self.template(snapshot, Prefetch::Record, None, &settings.host).await?;
        let place = self.registry.reserve_unnamed("recording")?;
        let start = Start::new(MachineSource::Template(&template), place);
        let vm = self.start(start, &settings, watch.clone()).await?.vm;
        let recording = async {
            let view = vm.view();
            vm.ask(&sample).await?;
            // The capture shows which of the touched pages were written.
            let _lock = vm.lock_for_capture(view.vmm()?).await?;
            let overlays = self.registry.disks(&view.dir, &view.record.source)?.new_overlays()?;
            let request = CaptureRequest { hold: true, overlays, ..CaptureRequest::default() };
            let (captured, _hold) = view.vmm()?.call("capture", |vmm| vmm.capture(request)).await?;
            let touches = self.pager.trace(view.record.pid).await?.touches;
            Ok(mvm_snapshotter::record(&store, id, &layout, touches, captured, &progress).await?)
        };
        let recorded: Result<Recorded> = recording.await;
        vm.stop().await;
        let Recorded { pages, written_pages, stored_bytes } = recorded?;
        self.pager.forget_working_set(id).await?;
        self.preloaded.clear().await;
        watch.lap("record");
        let working_set = WorkingSetInfo { pages, written_pages, stored_bytes };
        Ok(SnapshotRecorded { name, id, working_set, total_ms: watch.total_ms() })
    }
}

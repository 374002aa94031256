//! Records a snapshot's working set, on a clone that is then thrown away.

use std::sync::Arc;

use mvm_snapshotter::Recorded;
use mvm_store::{Name, Progress, Store};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::CaptureOrder;

use super::instance::Settings;
use super::restore::Restorable;
use super::{clones, disks};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::stopwatch::Stopwatch;
use crate::types::{Origin, RecordSnapshot, SnapshotRecorded, WorkingSetInfo};
use crate::vm::Question;

/// On failure the snapshot keeps the working set that it had.
pub(crate) async fn record(
    host: &Host,
    store: Store,
    reference: &Name,
    request: RecordSnapshot,
    progress: Arc<Progress>,
) -> Result<SnapshotRecorded> {
    if request.instance.name.is_some() {
        return Err(Error::Invalid("the clone is thrown away, so it takes no name".to_owned()));
    }
    let (mut watch, _writing) = (Stopwatch::start(), host.writes.read().await);
    let restorable = Restorable::find(host, store.clone(), reference).await?;
    let (layout, Origin { snapshot: name, snapshot_id: id }) =
        (restorable.plan.layout.clone(), restorable.origin.clone());
    let question = Question::new(&request.request, request.timeout_ms, layout.has_agent)?;
    let mut settings = Settings::new(request.instance, 1, layout.has_agent, &host.home)?;
    // Each page costs it a fault, so it is slower than any other clone.
    settings.ready_timeout = settings.ready_timeout.max(question.timeout);

    let blueprint = restorable.open(host, Prefetch::Record, None).await?;
    let place = host.backstage.reserve_like("recording")?;
    let (vm, _) = clones::start(host, place, &blueprint, &settings, watch.clone(), None).await?;
    let recording = async {
        vm.ask(&question).await?;
        let order =
            CaptureOrder { since: None, hold: true, overlays: disks::overlays(&vm.dir, &layout)? };
        let (captured, _hold) = vm.call("capture", |vmm| vmm.capture(order)).await?;
        let touches = host.pager.trace(vm.record().pid).await?.touches;
        Ok(mvm_snapshotter::record(&store, id, &layout, touches, captured, &progress).await?)
    };
    let recorded: Result<Recorded> = recording.await;
    vm.stop().await;
    let Recorded { pages, written_pages, stored_bytes } = recorded?;
    host.pager.forget(id).await?;
    watch.lap("record");
    let working_set = WorkingSetInfo { pages, written_pages, stored_bytes };
    Ok(SnapshotRecorded { name, id, working_set, total_ms: watch.total_ms() })
}

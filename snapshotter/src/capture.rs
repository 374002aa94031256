//! Takes a snapshot of a running VMM.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use futures::stream;
use mvm_store::{ContentHash, Draft, IfTaken, Labels, Manifest, MapReader, MapRoot, Name};
use mvm_store::{Progress, Published, SnapshotId, Store};
use mvm_vmm::{Capture, Vmm};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::layout::{MEMORY, disk_name};
use crate::{Error, Layout, transfer};

type Maps = BTreeMap<String, MapRoot>;

pub struct Request {
    pub name: Name,
    pub labels: Labels,
    pub if_taken: IfTaken,
    /// Keeps the VM frozen afterwards, for a caller that is about to stop it.
    pub hold: bool,
}

/// Where a VM came from, which decides what need not be read or stored again.
pub struct Lineage {
    pub layout: Layout,
    /// Holds the layout's maps, and so all that the VM has not written.
    pub source: Store,
    /// The snapshot that the VM was restored from.
    pub origin: Option<SnapshotId>,
    /// The VM's latest snapshot, or else its origin.
    pub parent: Option<SnapshotId>,
    /// Equal for VMs that booted alike, and so are likely to have pages in common.
    pub family: Option<ContentHash>,
}

pub struct Captured {
    pub published: Published,
    /// How long the VM stood still.
    pub pause: Duration,
    /// With `Request::hold`, the VM is frozen until this is dropped.
    pub hold: Option<UnixStream>,
}

/// What was read out of a frozen machine.
struct Saved {
    state: Vec<u8>,
    pause: Duration,
    hold: Option<UnixStream>,
}

/// On failure the VM goes on as it was, and the store has no new name.
///
/// `before` is awaited just before the freeze. What it gives is awaited as soon as the VM runs
/// again, unless that is held. A failure of either is the snapshot's.
pub async fn capture<E: From<Error>>(
    vmm: &Vmm,
    lineage: Lineage,
    store: &Store,
    request: Request,
    progress: &Progress,
    before: impl Future<Output = Result<impl Future<Output = Result<(), E>>, E>>,
) -> Result<Captured, E> {
    if lineage.source.identity() == store.identity()
        && let Some((_, map)) = lineage.layout.maps().pop()
    {
        // A draft would begin a new store where one that this VM needs is only away for now.
        MapReader::new(lineage.source.clone(), map).check_packs().await.map_err(Error::from)?;
    }
    let mut draft = store.draft(request.name, request.if_taken).await.map_err(Error::from)?;
    if request.hold {
        // The only good copy of the pages is about to go.
        draft.verify_reused();
    }
    let mut maps = Maps::new();
    let written = async {
        // All that can fail or be slow without the VM's help happens before the VM is frozen.
        prepare(&mut draft, &lineage, store, &mut maps, progress).await.map_err(Error::from)?;
        let (after, (thaw, thawed)) = (before.await?, oneshot::channel());
        let save = async {
            Ok(save(vmm, &lineage, request.hold, thaw, (&mut draft, &mut maps), progress).await?)
        };
        let after =
            async { if thawed.await.is_ok() && !request.hold { after.await } else { Ok(()) } };
        tokio::try_join!(save, after)
    };
    let Saved { state, pause, hold } = match written.await {
        Ok((saved, ())) => saved,
        Err(error) => return Err(draft.discard(error).await),
    };
    let (created, parent, labels) = (SystemTime::now(), lineage.parent, request.labels);
    let manifest = Manifest { created, parent, labels, maps, payload: state.into() };
    let publishing = Instant::now();
    let published = draft.publish(manifest, lineage.family).await.map_err(Error::from)?;
    let pause = if hold.is_some() { pause + publishing.elapsed() } else { pause };
    Ok(Captured { published, pause, hold })
}

impl Lineage {
    fn reader(&self, map: &Option<MapRoot>) -> Option<MapReader> {
        map.clone().map(|map| MapReader::new(self.source.clone(), map))
    }
}

/// Learns what the store has already, and puts the read-only disks in `maps`.
async fn prepare(
    draft: &mut Draft,
    lineage: &Lineage,
    store: &Store,
    maps: &mut Maps,
    progress: &Progress,
) -> Result<(), mvm_store::Error> {
    let is_local = lineage.source.identity() == store.identity();
    let base = lineage.reader(&lineage.layout.memory).filter(|_| is_local);
    let mut learned = false;
    if let Some(parent) = lineage.parent.filter(|&id| !is_local || lineage.origin != Some(id)) {
        learned = draft.learn(parent, base.as_ref()).await;
    }
    if !learned && let Some(family) = lineage.family {
        draft.learn_latest(family).await;
    }

    for (index, (shape, base)) in lineage.layout.disks.iter().enumerate() {
        let Some(base) = lineage.reader(base) else { continue };
        // Much of a guest's memory is its cache of these.
        if is_local && !draft.learn_map(&base).await {
            base.check_packs().await?;
        }
        if shape.read_only {
            let root = match is_local {
                true => base.root().clone(),
                false => {
                    draft.write_map(shape.pages, Some(&base), stream::empty(), progress).await?
                }
            };
            maps.insert(disk_name(index), root);
        }
    }
    Ok(())
}

/// Freezes the machine, and writes the maps of what can change. The disks go first, so that the
/// memory's pages can be found among theirs.
async fn save(
    vmm: &Vmm,
    lineage: &Lineage,
    hold: bool,
    thaw: oneshot::Sender<()>,
    (draft, maps): (&mut Draft, &mut Maps),
    progress: &Progress,
) -> Result<Saved, Error> {
    let (layout, vmm, started) = (&lineage.layout, vmm.clone(), Instant::now());
    let frozen = spawn_blocking(move || vmm.capture()).await.map_err(mvm_store::Error::from)?;
    let Capture { state, pages, stream, disks } = frozen?;
    let hold = hold.then(|| stream.try_clone()).transpose().map_err(mvm_wire::Error::Io)?;
    progress.expect(pages.bytes());

    let writable: Vec<_> =
        layout.disks.iter().enumerate().filter(|(_, disk)| !disk.0.read_only).collect();
    if writable.len() != disks.len() {
        return Err(mvm_wire::Error::Malformed("it has other disks".to_owned()).into());
    }
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for ((index, (shape, base)), changes) in writable.into_iter().zip(disks) {
        let (runs, queued) = transfer::channel();
        reads.push(runs.of_disk(changes, base.as_ref(), progress));
        writes.push((disk_name(index), shape.pages, lineage.reader(base), queued));
    }
    let (memory, queued) = transfer::channel();
    writes.push((MEMORY.to_owned(), layout.config.pages(), lineage.reader(&layout.memory), queued));

    // A failed read ends the writing with it, so no map is made of a part.
    let read = async {
        for disk in reads {
            disk.await.map_err(mvm_store::Error::Source)?;
        }
        memory.of_memory(stream, &pages).await.map_err(mvm_store::Error::Source)?;
        let _ = thaw.send(());
        Ok::<_, mvm_store::Error>(started.elapsed())
    };
    let write = async {
        for (name, pages, base, queued) in writes {
            maps.insert(name, draft.write_map(pages, base.as_ref(), queued, progress).await?);
        }
        Ok(())
    };
    let (pause, ()) = tokio::try_join!(biased; read, write)?;
    Ok(Saved { state, pause: if hold.is_some() { started.elapsed() } else { pause }, hold })
}

//! Takes a snapshot of a running VMM.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use bytes::BytesMut;
use futures::{Stream, stream};
use mvm_store::{ContentHash, Draft, IfTaken, LEAF_PAGES, Labels, Manifest, MapReader, Name};
use mvm_store::{PageNo, PageRun, Progress, Published, SnapshotId, Store};
use mvm_vmm::{Capture, MachineConfig, PageSet, Vmm};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::{Error, MEMORY};

/// How many runs of up to 512 KiB may wait for the store. A VM that has written less than this
/// goes on without waiting for the store at all.
const QUEUED_RUNS: usize = 128;

pub struct Request {
    pub name: Name,
    pub labels: Labels,
    pub if_taken: IfTaken,
    /// Keeps the VM frozen afterwards, for a caller that is about to stop it.
    pub hold: bool,
}

/// Where a VM's memory came from, which decides what need not be read or stored again.
pub struct Lineage {
    /// The snapshot that the VM was restored from, which holds all that it has not written.
    pub base: Option<(SnapshotId, MapReader)>,
    /// The VM's latest snapshot, or else its base.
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

/// On failure the VM goes on as it was, and the store has no new name.
pub async fn capture(
    (vmm, config): (&Vmm, MachineConfig),
    lineage: Lineage,
    store: &Store,
    request: Request,
    progress: &Progress,
) -> Result<Captured, Error> {
    // All that can fail or be slow without the VM's help happens before the VM is frozen.
    let mut draft = store.draft(request.name, request.if_taken).await?;
    learn(&mut draft, &lineage, store).await;

    let started = Instant::now();
    let vmm = vmm.clone();
    let frozen = spawn_blocking(move || vmm.capture()).await.map_err(mvm_store::Error::from)?;
    let Capture { state, pages, stream } = frozen?;
    let hold = request.hold.then(|| stream.try_clone()).transpose().map_err(mvm_wire::Error::Io)?;
    progress.expect(pages.bytes());

    let (sender, receiver) = mpsc::channel(QUEUED_RUNS);
    let base = lineage.base.as_ref().map(|(_, map)| map);
    let (thawed, memory) = tokio::join!(
        receive(stream, &pages, sender),
        draft.write_map(config.pages(), base, drain(receiver), progress),
    );
    let memory = match memory {
        Ok(memory) => memory,
        Err(error) => {
            drop(hold);
            return Err(draft.discard(error).await.into());
        }
    };
    let manifest = Manifest {
        created: SystemTime::now(),
        parent: lineage.parent,
        labels: request.labels,
        maps: [(MEMORY.to_owned(), memory)].into(),
        payload: state.into(),
    };
    let published = draft.publish(manifest, lineage.family).await?;
    let pause = if hold.is_some() { started.elapsed() } else { thawed - started };
    Ok(Captured { published, pause, hold })
}

async fn learn(draft: &mut Draft, lineage: &Lineage, store: &Store) {
    let base = lineage.base.as_ref().filter(|(_, map)| map.store().identity() == store.identity());
    let mut learned = false;
    if let Some(parent) = lineage.parent
        && base.is_none_or(|&(id, _)| id != parent)
    {
        learned = draft.learn(parent, base.map(|(_, map)| map)).await;
    }
    if !learned && let Some(family) = lineage.family {
        draft.learn_latest(family).await;
    }
}

/// Reads the pages from the VMM, then lets it go by closing the stream, and says when that was.
async fn receive(
    stream: UnixStream,
    pages: &PageSet,
    runs: mpsc::Sender<io::Result<PageRun>>,
) -> Instant {
    let read_all = async {
        stream.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(stream)?;
        for range in pages.runs(LEAF_PAGES) {
            let mut data = BytesMut::zeroed(range.bytes());
            stream.read_exact(&mut data).await.map_err(|_| io::Error::other("the VM has ended"))?;
            let run = PageRun { first: PageNo(range.first), data: data.freeze() };
            if runs.send(Ok(run)).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    if let Err(error) = read_all.await {
        // The writer must not take a cut-off stream for a whole one.
        let _ = runs.send(Err(error)).await;
    }
    Instant::now()
}

fn drain<T>(mut receiver: mpsc::Receiver<T>) -> impl Stream<Item = T> {
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

//! Imports and exports Firecracker's own snapshots. In a store, the state file is the payload, and
//! the memory file is a page map.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crc_fast::CrcAlgorithm;
use futures::{StreamExt, TryStreamExt, stream};
use mvm_store::{
    ContentHash, Error, Header, IfTaken, LEAF_BYTES, LEAF_PAGES, Labels, Manifest, MapReader,
    MapRoot, StagedFile,
};
use mvm_store::{Name, PAGE_SIZE, PageNo, PageRun, Progress, Published, Result, Snapshot, Store};
use mvm_vmm::{PageRange, PageSet};
use mvm_wire::units::size;
use tokio::task::spawn_blocking;

use crate::firecracker_state::memory_mib;

/// The name of the page map that holds the memory file. It marks a snapshot as Firecracker's.
pub(crate) const MEMORY: &str = "firecracker-memory";
/// The most that is read of a state file. The state of 32 vCPUs takes a twentieth of this.
const MAX_STATE: u64 = 10 << 20;
const PARALLEL_READS: usize = 8;

/// The paths of a Firecracker snapshot's two files.
pub struct Files {
    pub state: PathBuf,
    pub memory: PathBuf,
}

/// Whether a snapshot was imported from Firecracker.
pub fn is_firecrackers(snapshot: &Header) -> bool {
    snapshot.map_bytes(MEMORY).is_some()
}

/// The page map of the memory file. Fails unless the snapshot is Firecracker's.
pub fn memory(snapshot: &Snapshot) -> Result<&MapRoot> {
    let foreign = || {
        Error::Invalid(format!(
            "the snapshot {} is mvm's own, which Firecracker cannot load",
            snapshot.name
        ))
    };
    snapshot.manifest.maps.get(MEMORY).ok_or_else(foreign)
}

/// Stores a Firecracker snapshot under `name`. With a `parent`, the memory file is a diff, whose
/// holes stand for the parent's pages.
pub async fn import(
    store: &Store,
    (files, parent): (Files, Option<Snapshot>),
    name: Name,
    if_taken: IfTaken,
    progress: &Progress,
) -> Result<Published> {
    let base = parent
        .as_ref()
        .map(memory)
        .transpose()?
        .map(|it| MapReader::new(store.clone(), it.clone()));
    let path = files.memory.display().to_string();
    let read = move || Ok::<_, Error>((read_state(&files.state)?, open_memory(&files.memory)?));
    let (payload, (file, pages, data)) = spawn_blocking(read).await??;
    let bytes = u64::from(pages) * PAGE_SIZE as u64;
    if let Some(other) = base.as_ref().map(|it| it.root().bytes()).filter(|&it| it != bytes) {
        return Err(Error::Invalid(format!(
            "{path} has {}, and the parent {}",
            size(bytes),
            size(other)
        )));
    }
    // Hot-plugged memory follows the boot memory in the file, so the file may be longer than the
    // state says.
    if let Some(whole) = memory_mib(&payload).filter(|&mib| bytes >> 20 < mib) {
        return Err(Error::Invalid(format!(
            "{path} has {} MiB, and the state's guest {whole} MiB; it is cut off, or another VM's",
            bytes >> 20
        )));
    }
    let warning = match (&base, data.len() == u64::from(pages)) {
        (None, false) => Some("has holes, which are taken for zeroes; a diff needs --parent"),
        (Some(_), true) => Some(
            "has no holes, so nothing is taken from the parent; a copy of a diff must keep them",
        ),
        _ => None,
    };

    let family = ContentHash::of(format!("{MEMORY} {pages}").as_bytes());
    let mut draft = store.draft(name, if_taken).await?;
    draft.verify_reused();
    if base.is_none() {
        draft.learn_latest(family).await;
    }
    progress.expect(data.bytes());
    let (file, ranges) = (Arc::new(file), Vec::from_iter(data.runs(LEAF_PAGES)));
    let runs =
        stream::iter(ranges).map(|range| read_run(file.clone(), range)).buffered(PARALLEL_READS);
    let written = async {
        let root = draft.write_map(pages, base.as_ref(), runs, progress).await?;
        let mut maps = BTreeMap::from([(MEMORY.to_owned(), root)]);
        draft.leave_damaged_packs(&mut maps, progress).await?;
        // The pages from the parent have not been read back yet, which they must be before a name
        // is replaced.
        if base.is_some() && draft.replaces_a_name() {
            draft.check_maps(&maps, progress).await?;
        }
        Ok(maps)
    };
    let maps = match written.await {
        Ok(maps) => maps,
        Err(error) => return Err(draft.discard(error).await),
    };
    let manifest = Manifest {
        created: SystemTime::now(),
        parent: parent.map(|it| it.manifest.id()),
        labels: Labels::default(),
        maps,
        payload: payload.into(),
    };
    let mut published = draft.publish(manifest, Some(family)).await?;
    published.warnings.extend(warning.map(|it| format!("{path} {it}")));
    Ok(published)
}

/// Writes a snapshot as Firecracker's two files, in full and not as a diff. Neither file appears
/// until both are complete. Returns their total size.
pub async fn export(
    store: &Store,
    snapshot: &Snapshot,
    files: &Files,
    if_taken: IfTaken,
    progress: &Progress,
) -> Result<u64> {
    let map = MapReader::new(store.clone(), memory(snapshot)?.clone());
    if is_same_place(&files.state, &files.memory) {
        return Err(Error::Invalid("the state and the memory need a file each".to_owned()));
    }
    let (state, staged) =
        (stage_state(snapshot, &files.state, if_taken)?, StagedFile::new(&files.memory, if_taken)?);
    let hold = store.hold([map.root()]);
    let written = write_memory(&map, &staged, progress).await;
    hold.release().await;
    written?;
    StagedFile::place_all(vec![staged, state])?;
    Ok(map.root().bytes() + snapshot.manifest.payload.len() as u64)
}

/// Writes only the state file. A file that holds this very state already is left as it is.
pub fn write_state(snapshot: &Snapshot, path: &Path, if_taken: IfTaken) -> Result<()> {
    if read_state(path).is_ok_and(|old| old == snapshot.manifest.payload) {
        return Ok(());
    }
    stage_state(snapshot, path, if_taken)?.place()
}

/// Whether two paths name the same entry of the same folder. The entry need not exist yet.
pub fn is_same_place(one: &Path, other: &Path) -> bool {
    let folder = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    one.file_name() == other.file_name() && folder(one) == folder(other)
}

fn open(path: &Path) -> io::Result<File> {
    path.metadata()?
        .is_file()
        .then(|| File::open(path))
        .ok_or(io::Error::other("it is not a regular file"))?
}

/// Reads a state file, and checks its CRC. The format varies, but every release of Firecracker ends
/// it with the same checksum.
fn read_state(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)
        .and_then(|file| file.take(MAX_STATE).read_to_end(&mut bytes))
        .map_err(unreadable(path))?;
    let is_valid = bytes.split_last_chunk().is_some_and(|(state, &sum)| {
        sum != [0; 8]
            && crc_fast::checksum(CrcAlgorithm::Crc64Redis, state) == u64::from_le_bytes(sum)
    });
    let refusal = || {
        Error::Invalid(format!(
            "{} is no state file of Firecracker's, or is damaged",
            path.display()
        ))
    };
    is_valid.then_some(bytes).ok_or_else(refusal)
}

/// Opens a memory file. Also returns its size in pages, and the pages at which it has data.
fn open_memory(path: &Path) -> Result<(File, u32, PageSet)> {
    let examine = || {
        let file = open(path)?;
        let bytes = file.metadata()?.len();
        let pages = u32::try_from(bytes / PAGE_SIZE as u64)
            .ok()
            .filter(|_| bytes > 0 && bytes.is_multiple_of(1 << 20));
        let pages = pages.ok_or(io::Error::other("it is no guest's memory, which is whole MiB"))?;
        PageSet::with_data_in(&file).map(|data| (file, pages, data))
    };
    examine().map_err(unreadable(path))
}

async fn read_run(file: Arc<File>, range: PageRange) -> io::Result<PageRun> {
    let read = move || {
        let (mut data, first) = (vec![0; range.bytes()], PageNo(range.first));
        file.read_exact_at(&mut data, first.byte_offset())
            .map(|()| PageRun { first, data: data.into() })
    };
    spawn_blocking(read).await?
}

async fn write_memory(map: &MapReader, staged: &StagedFile<'_>, progress: &Progress) -> Result<()> {
    let read = |number| {
        let map = map.clone();
        tokio::spawn(async move {
            let Some(leaf) = map.leaf(number).await? else { return Ok(Vec::new()) };
            leaf.read(|_| true).await
        })
    };
    staged.with(|file| file.set_len(map.root().bytes()))?;
    let leaves = Vec::from_iter(map.root().leaves());
    progress.expect(leaves.len() as u64 * LEAF_BYTES);
    let mut leaves = stream::iter(leaves).map(read).buffered(PARALLEL_READS);
    while let Some(pages) = leaves.try_next().await? {
        for (page, bytes) in pages? {
            staged.with(|file| file.write_all_at(&bytes, page.byte_offset()))?;
        }
        progress.advance(LEAF_BYTES);
    }
    Ok(())
}

fn stage_state<'a>(
    snapshot: &Snapshot,
    path: &'a Path,
    if_taken: IfTaken,
) -> Result<StagedFile<'a>> {
    let staged = StagedFile::new(path, if_taken)?;
    staged.with(|mut file| file.write_all(&snapshot.manifest.payload)).map(|()| staged)
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Invalid(format!("cannot read {}: {cause}", path.display()))
}

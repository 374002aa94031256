//! The map in which a sleep stores a machine's state and its changed pages, and from which a wake reads
//! them.

use std::fmt::Display;
use std::future::ready;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::{io, mem};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use mvm_store::{Draft, Error, LEAF_PAGES, MapReader, MapRoot, PAGE_SIZE, PageNo, PageRun};
use mvm_store::{Progress, Result, Scope, Store, split_by_leaf};
use mvm_vmm::{PageRange, PageSet};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

const PARALLEL_LEAVES: usize = 16;

/// What a VM's record keeps of its sleep. With the VM's bases, it is all that a wake needs, so a wake
/// reads no manifest and needs no tenant's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedMachine {
    /// The changed pages, and then an encoded [`Trailer`].
    pub(crate) map: MapRoot,
    changed_pages: u32,
}

/// The stored description of a sleeping machine. Its format cannot change.
#[derive(Serialize, Deserialize)]
pub(crate) struct Trailer {
    pub state: Vec<u8>,
    pub changed: Vec<PageRange>,
    pub freed: Vec<PageRange>,
}

/// A [`SavedMachine`] whose description has been read from the store.
pub struct LoadedMachine {
    /// An encoded `MachineState`.
    pub state: Bytes,
    pub changed: ChangedPages,
    pub freed: PageSet,
}

/// The pages in which a sleeping VM's memory differs from its base.
pub struct ChangedPages {
    pub pages: PageSet,
    reader: MapReader,
    leaves: Arc<[Mutex<LeafState>]>,
}

/// How far one leaf of changed pages has come.
enum LeafState {
    /// It has these pages of the map.
    Unread(Range<u32>),
    Read(Vec<Bytes>),
    Taken,
}

impl SavedMachine {
    /// Stores `changes` end to end and `trailer` after them, and reads all of it back.
    pub(crate) async fn write(
        draft: &mut Draft,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        trailer: &Trailer,
        progress: &Progress,
    ) -> Result<Self> {
        let changed_pages: u32 = trailer.changed.iter().map(|run| run.count).sum();
        let mut bytes = postcard::to_stdvec(trailer).map_err(malformed)?;
        bytes.resize(bytes.len().next_multiple_of(PAGE_SIZE), 0);
        let pages = changed_pages + page_count(&bytes);
        let tail = bytes.chunks(PAGE_SIZE).map(|page| Ok(Bytes::copy_from_slice(page)));
        let mut next = 0;
        let runs = changes.map_ok(|run| run.data).chain(stream::iter(Vec::from_iter(tail))).map_ok(
            move |data| {
                let first = PageNo(next);
                next += page_count(&data);
                PageRun { first, data }
            },
        );
        let map = draft.write_map(pages, None, runs, progress).await?;
        draft.read_back(&map, Scope::Whole, progress).await?;
        Ok(Self { map, changed_pages })
    }

    /// Reads the trailer, and begins to read the changed pages.
    pub async fn load(&self, store: &Store) -> Result<LoadedMachine> {
        let reader = MapReader::new(store.prefetching(), self.map.clone());
        let leaves = split_by_leaf(0..self.changed_pages).map(LeafState::Unread).map(Mutex::new);
        let leaves: Arc<[_]> = leaves.collect();
        // The read-ahead seldom yields, so on a worker thread it would hold up the tasks that it wakes.
        let ahead = read_ahead(reader.clone(), Arc::downgrade(&leaves));
        spawn_blocking(move || Handle::current().block_on(ahead));
        let Trailer { state, changed, freed } = read_trailer(&reader, self.changed_pages).await?;
        let [pages, freed] = [changed, freed].map(PageSet::from_iter);
        if pages.len() != u64::from(self.changed_pages) {
            return Err(malformed("it has the wrong number of pages"));
        }
        let changed = ChangedPages { pages, reader, leaves };
        Ok(LoadedMachine { state: state.into(), changed, freed })
    }
}

impl ChangedPages {
    /// Calls `put` with each verified page and its number in the RAM, on several cores. It can be called
    /// only once.
    pub async fn take_each<E: From<Error> + Send + 'static>(
        &self,
        put: impl Fn(u32, &[u8]) -> Result<(), E> + Send + Sync + 'static,
    ) -> Result<(), E> {
        let put = Arc::new(put);
        let numbers = Vec::from_iter(self.pages.runs(u32::MAX).flat_map(PageRange::numbers));
        let take = |(leaf, numbers): (usize, Vec<u32>)| {
            let (reader, leaves, put) = (self.reader.clone(), self.leaves.clone(), put.clone());
            tokio::spawn(async move {
                let state = mem::replace(&mut *leaves[leaf].lock().await, LeafState::Taken);
                let pages = match state {
                    LeafState::Unread(pages) => read_in_leaf(&reader, pages).await?,
                    LeafState::Read(pages) => pages,
                    LeafState::Taken => return Err(malformed("its pages were used before").into()),
                };
                numbers.into_iter().zip(pages).try_for_each(|(number, page)| put(number, &page))
            })
        };
        let leaves = Vec::from_iter(numbers.chunks(LEAF_PAGES as usize).map(Vec::from).enumerate());
        let takes = stream::iter(leaves).map(take).buffer_unordered(PARALLEL_LEAVES);
        takes.map_err(|cause| Error::from(cause).into()).try_for_each(ready).await
    }
}

async fn read_trailer(reader: &MapReader, first_page: u32) -> Result<Trailer> {
    let mut pages = Vec::new();
    for range in split_by_leaf(first_page..reader.root().pages()) {
        pages.extend(read_in_leaf(reader, range).await?);
    }
    postcard::from_bytes(&pages.concat()).map_err(malformed)
}

/// Reads leaves while the wake gets a VMM ready. It goes from the last one down until it meets
/// `take_each`, which goes up, or until the wake is given up. `take_each` meets any failure again, and
/// reports it.
async fn read_ahead(reader: MapReader, leaves: Weak<[Mutex<LeafState>]>) {
    for from_end in 0.. {
        let Some(leaves) = leaves.upgrade() else { return };
        let Some(leaf) = leaves.iter().nth_back(from_end) else { return };
        let Ok(mut state) = leaf.try_lock() else { return };
        let LeafState::Unread(pages) = &*state else { return };
        let Ok(read) = read_in_leaf(&reader, pages.clone()).await else { return };
        *state = LeafState::Read(read);
    }
}

/// Reads `pages`, which lie in one leaf. The result includes the zero pages, which a map does not store.
async fn read_in_leaf(reader: &MapReader, pages: Range<u32>) -> Result<Vec<Bytes>> {
    let mut content = vec![Bytes::from_static(&[0; PAGE_SIZE]); pages.len()];
    if let Some(leaf) = reader.leaf(PageNo(pages.start).leaf()).await? {
        let stored = leaf.read(|page| pages.contains(&page.0)).await?;
        for (page, bytes) in stored.into_iter().filter(|(page, _)| pages.contains(&page.0)) {
            content[(page.0 - pages.start) as usize] = bytes;
        }
    }
    Ok(content)
}

fn page_count(bytes: &[u8]) -> u32 {
    u32::try_from(bytes.len() / PAGE_SIZE).unwrap_or(u32::MAX)
}

fn malformed(cause: impl Display) -> Error {
    Error::Invalid(format!("the VM's saved state is malformed: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use mvm_store::{StoreConfig, StoreUrl, Stores};

    use super::*;

    #[tokio::test]
    async fn a_wake_gets_each_changed_page_even_if_it_or_its_whole_leaf_is_zero() {
        let folder = tempfile::tempdir().unwrap();
        let config = StoreConfig::from(StoreUrl::Dir(folder.path().join("store")));
        let store = Stores::new(folder.path().join("cache")).open(&config).await.unwrap();
        let mut draft = store.vms().draft_own("vm".parse().unwrap()).await.unwrap();
        let changed = vec![PageRange::from(3..5), PageRange::from(1000..1300)];
        let content = |page: u32| if page == 4 || page > 1290 { page.to_le_bytes()[0] } else { 0 };
        let numbers = Vec::from_iter(changed.iter().flat_map(|run| run.numbers()));
        let run =
            |page| Ok(PageRun { first: PageNo(page), data: vec![content(page); PAGE_SIZE].into() });
        let state = [vec![1], vec![0; 3 * PAGE_SIZE], vec![2]].concat();
        let trailer = Trailer { state, changed, freed: Vec::new() };
        let (runs, progress) = (stream::iter(numbers.clone()).map(run), Progress::default());
        let saved = SavedMachine::write(&mut draft, runs, &trailer, &progress).await.unwrap();

        let (loaded, (sender, pages)) = (saved.load(&store).await.unwrap(), mpsc::channel());
        assert_eq!(loaded.state, trailer.state);
        let put = move |page, bytes: &[u8]| {
            sender.send((page, bytes[9])).unwrap();
            Ok::<_, Error>(())
        };
        loaded.changed.take_each(put).await.unwrap();
        let mut pages = Vec::from_iter(pages);
        pages.sort_unstable();
        assert_eq!(pages, Vec::from_iter(numbers.into_iter().map(|page| (page, content(page)))));
    }
}

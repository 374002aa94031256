//! The map in which a sleep stores a machine's state and its changed pages, and from which a wake reads
//! them.

use std::fmt::Display;
use std::future::ready;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use mvm_store::{Draft, Error, LEAF_PAGES, MapReader, MapRoot, PAGE_SIZE, PageNo, PageRun};
use mvm_store::{Progress, Result, Scope, Store};
use mvm_vmm::{PageRange, PageSet};
use serde::{Deserialize, Serialize};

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

    /// Reads the trailer.
    pub async fn load(&self, store: &Store) -> Result<LoadedMachine> {
        let (reader, mut bytes) =
            (MapReader::new(store.prefetching(), self.map.clone()), Vec::new());
        let pages = Vec::from_iter((self.changed_pages..self.map.pages()).map(PageNo));
        for in_leaf in pages.chunk_by(|one, next| one.leaf() == next.leaf()) {
            let append = |page: &[u8; _]| {
                bytes.extend_from_slice(page);
                Ok::<_, Error>(())
            };
            read_in_leaf(&reader, in_leaf, append).await?;
        }
        let Trailer { state, changed, freed } = postcard::from_bytes(&bytes).map_err(malformed)?;
        let changed = ChangedPages { pages: changed.into_iter().collect(), reader };
        if changed.pages.len() != u64::from(self.changed_pages) {
            return Err(malformed("it has the wrong number of pages"));
        }
        Ok(LoadedMachine { state: state.into(), changed, freed: freed.into_iter().collect() })
    }
}

impl ChangedPages {
    /// Reads and verifies the pages on several cores, and calls `put` with each one and its number in
    /// the RAM.
    pub async fn for_each<E: From<Error> + Send + 'static>(
        &self,
        put: impl Fn(u32, &[u8; PAGE_SIZE]) -> Result<(), E> + Send + Sync + 'static,
    ) -> Result<(), E> {
        let (put, in_ram) = (Arc::new(put), self.pages.runs(u32::MAX).flat_map(PageRange::numbers));
        let pairs: Vec<(PageNo, u32)> = (0..).map(PageNo).zip(in_ram).collect();
        let read = |pairs: Vec<(PageNo, u32)>| {
            let (reader, put) = (self.reader.clone(), put.clone());
            tokio::spawn(async move {
                let (in_map, in_ram): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
                let mut in_ram = in_ram.into_iter();
                let put = |page: &_| in_ram.next().map_or(Ok(()), |number| put(number, page));
                read_in_leaf(&reader, &in_map, put).await
            })
        };
        let leaves = Vec::from_iter(pairs.chunks(LEAF_PAGES as usize).map(<[_]>::to_vec));
        let reads = stream::iter(leaves).map(read).buffer_unordered(PARALLEL_LEAVES);
        reads.map_err(|cause| Error::from(cause).into()).try_for_each(ready).await
    }
}

/// Calls `put` for each of `pages`, which are consecutive and lie in one leaf. That includes the zero
/// pages, which a map does not store.
async fn read_in_leaf<E: From<Error>>(
    reader: &MapReader,
    pages: &[PageNo],
    mut put: impl FnMut(&[u8; PAGE_SIZE]) -> Result<(), E>,
) -> Result<(), E> {
    let Some((&first, &last)) = pages.first().zip(pages.last()) else { return Ok(()) };
    let stored = match reader.leaf(first.leaf()).await? {
        Some(leaf) => leaf.read(|page| (first..=last).contains(&page)).await?,
        None => Vec::new(),
    };
    for page in pages {
        let found = stored.binary_search_by_key(page, |&(number, _)| number).ok();
        let bytes = found.and_then(|index| stored[index].1.first_chunk());
        put(bytes.unwrap_or(&[0; PAGE_SIZE]))?;
    }
    Ok(())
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
        let put = move |page, bytes: &[u8; _]| {
            sender.send((page, bytes[9])).unwrap();
            Ok::<_, Error>(())
        };
        loaded.changed.for_each(put).await.unwrap();
        let mut pages = Vec::from_iter(pages);
        pages.sort_unstable();
        assert_eq!(pages, Vec::from_iter(numbers.into_iter().map(|page| (page, content(page)))));
    }
}

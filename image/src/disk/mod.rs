//! Produces the bytes of a disk, raw or EROFS, as a stream of pages for the store.

mod erofs;
mod layout;
mod pages;

use std::io;
use std::sync::Arc;

use futures::{Stream, stream};
use mvm_store::{PAGE_SIZE, PageRun, Progress};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use self::layout::Layout;
use self::pages::PageWriter;
use crate::data::Data;
use crate::error::flaw;
use crate::tree::Tree;

/// The largest disk that can be imported.
pub(crate) const MAX_BYTES: u64 = 256 << 30;
/// How many runs of up to 512 KiB may wait for the consumer.
const QUEUED_RUNS: usize = 8;
/// The size of a page, and of a block of the file system.
const BLOCK: u64 = PAGE_SIZE as u64;

/// A disk whose size and layout are known, and that is ready to be written.
pub(crate) struct Disk {
    pages: u32,
    content: Content,
}

enum Content {
    Raw(Data),
    Erofs(Tree, Layout),
}

impl Disk {
    pub fn raw(data: Data) -> io::Result<Self> {
        if data.size == 0 {
            return Err(flaw("it is empty"));
        }
        Ok(Self { pages: page_count(data.size)?, content: Content::Raw(data) })
    }

    pub fn erofs(tree: Tree) -> io::Result<Self> {
        let layout = Layout::plan(&tree)?;
        Ok(Self { pages: page_count(layout.size)?, content: Content::Erofs(tree, layout) })
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    /// Produces the disk's pages on a blocking thread, while the caller consumes them. The thread ends
    /// at the last page, at an error, or when the stream is dropped.
    pub fn stream(
        self,
        progress: Arc<Progress>,
    ) -> (impl Stream<Item = io::Result<PageRun>> + Send, JoinHandle<()>) {
        let (sender, mut receiver) = mpsc::channel(QUEUED_RUNS);
        let producer = spawn_blocking(move || {
            if let Err(error) = self.write(PageWriter::new(sender.clone(), progress)) {
                // If no one listens, the consumer has failed first, and its error is the one to report.
                let _ = sender.blocking_send(Err(error));
            }
        });
        (stream::poll_fn(move |context| receiver.poll_recv(context)), producer)
    }

    fn write(self, mut pages: PageWriter) -> io::Result<()> {
        match &self.content {
            Content::Raw(data) => {
                pages.expect(data.extents.iter().map(|e| e.len.next_multiple_of(BLOCK)).sum());
                pages.copy(0, data)?;
            }
            Content::Erofs(tree, layout) => layout.write(tree, &mut pages)?,
        }
        pages.finish()
    }
}

fn page_count(bytes: u64) -> io::Result<u32> {
    u32::try_from(bytes.div_ceil(BLOCK)).ok().filter(|_| bytes <= MAX_BYTES).ok_or_else(too_large)
}

pub(crate) fn too_large() -> io::Error {
    flaw(format!("the image is larger than the limit of {} GiB", MAX_BYTES >> 30))
}

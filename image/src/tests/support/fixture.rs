//! A store and a folder to work in.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use mvm_api::ErrorCode;
use mvm_api::ImageConfig;
use mvm_store::{ChunkId, IfTaken, LeafReader, MapReader, Store, StoreConfig};
use mvm_store::{Progress, StoreUrl, Stores};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{Compression, Layout, Listing, config, erofs, list_folder, run};
use crate::{Error, Image, Imported, Result, Source, Target};

pub struct Fixture {
    pub runtime: Runtime,
    pub store: Store,
    folder: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        let (runtime, folder) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let config = StoreConfig::from(StoreUrl::Dir(folder.path().join("store")));
        let store = runtime.block_on(Stores::new(folder.path().join("cache")).open(&config));
        Self { runtime, store: store.unwrap(), folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Runs a shell command in the fixture's folder.
    pub fn shell(&self, line: &str) -> String {
        run(Command::new("sh")
            .arg("-ec")
            .arg(format!("umask 022; {line}"))
            .current_dir(&self.folder))
    }

    pub fn skopeo_copy(&self, arguments: &str) {
        self.shell(&format!("skopeo --insecure-policy --tmpdir . copy --quiet {arguments}"));
    }

    /// Makes an OCI layout with one image, whose tag is `v1`.
    pub fn layout(&self, name: &str, layers: &[Vec<u8>], compression: Compression) -> PathBuf {
        let mut layout = Layout::new(self.path(name));
        layout.tag("v1", layout.image(layers, compression, config()));
        self.path(name)
    }

    /// Imports in a task of its own, as the daemon does.
    pub fn import_as(&self, source: Source, name: &str, if_taken: IfTaken) -> Result<Imported> {
        let (store, scratch, name) =
            (self.store.clone(), self.path("scratch"), name.parse().unwrap());
        let progress = Arc::<Progress>::default();
        let task = self.runtime.spawn(async move {
            let (store, scratch) = (&store, &scratch);
            let target = Target { store, name, if_taken, scratch, progress: progress.clone() };
            let imported = crate::import(source, target).await?;
            assert_eq!(progress.done(), progress.total());
            Ok(imported)
        });
        self.runtime.block_on(task).unwrap()
    }

    pub fn try_import(&self, source: Source) -> Result<Imported> {
        let name = source.default_name();
        self.import_as(source, name.as_str(), IfTaken::Replace)
    }

    pub fn import(&self, path: impl AsRef<Path>) -> Image {
        self.try_import(Source::Path(self.folder.path().join(path))).unwrap().image
    }

    pub fn import_stream(
        &self,
        tar: impl Read + Send + 'static,
        config: ImageConfig,
        relative: Option<&Image>,
    ) -> Result<Imported> {
        let (store, scratch, name) =
            (self.store.clone(), self.path("scratch"), "stream".parse().unwrap());
        let relative = relative.map(|image| self.reader(image));
        let task = self.runtime.spawn(async move {
            let (store, scratch, progress) = (&store, &scratch, Arc::default());
            let target = Target { store, name, if_taken: IfTaken::Replace, scratch, progress };
            let import = crate::TarImport::begin(Vec::from_iter(relative), None, target).await?;
            import.finish(tar, config, "a stream".to_owned()).await
        });
        self.runtime.block_on(task).unwrap()
    }

    /// The error of an import that must fail, and leave no trace.
    pub fn refuse(&self, source: Source) -> Error {
        let before = self.objects();
        let error = self.try_import(source).unwrap_err();
        assert_eq!(self.objects(), before, "after {error}");
        assert_eq!(fs::read_dir(self.path("scratch")).map_or(0, Iterator::count), 0);
        error
    }

    /// The files in the store, but for the one that says it is a store.
    pub fn objects(&self) -> BTreeSet<String> {
        let found = self.shell("test ! -d store || find store -type f ! -name mvm-store.json");
        found.lines().map(str::to_owned).collect()
    }

    pub fn chunks(&self, image: &Image) -> BTreeSet<ChunkId> {
        let leaves = self.leaves(image);
        leaves.iter().flat_map(|leaf| leaf.pages().map(|(_, _, chunk)| chunk)).collect()
    }

    /// Copies an image's disk to the file `disk`.
    pub fn export(&self, image: &Image) -> PathBuf {
        let file = File::create(self.path("disk")).unwrap();
        file.set_len(image.disk.bytes()).unwrap();
        for leaf in self.leaves(image) {
            for (page, bytes) in self.runtime.block_on(leaf.read(|_| true)).unwrap() {
                file.write_all_at(&bytes, page.byte_offset()).unwrap();
            }
        }
        self.path("disk")
    }

    /// All that an image's disk holds, once `fsck.erofs` has found it sound.
    pub fn list(&self, image: &Image) -> Listing {
        let disk = self.export(image);
        assert_eq!(self.shell("fsck.erofs --extract disk 2>&1"), "");
        erofs::list(&fs::read(disk).unwrap())
    }

    /// What `fsck.erofs` unpacks. It restores no hard links or extended attributes.
    pub fn extract(&self, image: &Image) -> Listing {
        self.export(image);
        self.shell(
            "rm -rf tree; fsck.erofs --extract=tree --no-preserve-owner --preserve-perms disk",
        );
        list_folder(&self.path("tree"))
    }

    /// What `umoci` makes of the image `v1` in a layout. Without root it restores no owners.
    pub fn umoci(&self, layout: &str) -> Listing {
        self.shell(&format!("rm -rf bundle; umoci unpack --rootless --image {layout}:v1 bundle"));
        list_folder(&self.path("bundle/rootfs"))
    }

    fn reader(&self, image: &Image) -> MapReader {
        MapReader::new(self.store.clone(), image.disk.clone())
    }

    fn leaves(&self, image: &Image) -> Vec<LeafReader> {
        let map = self.reader(image);
        let load = |leaf| self.runtime.block_on(map.leaf(leaf)).unwrap().unwrap();
        image.disk.leaves().map(load).collect()
    }
}

#[track_caller]
pub fn assert_fails(error: &Error, code: ErrorCode, words: &str) {
    let message = error.to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
    assert!(!message.contains(char::is_control), "{message:?}");
    assert_eq!(error.code(), code, "{message}");
}

//! Exports one snapshot as one tar file, and imports such a file.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::backend::{Archive, Backend};
use crate::error::optional;
use crate::{Error, IfTaken, Name, Progress, Published, Result, Snapshot, Store, StoreConfig};
use crate::{StagedFile, StoreUrl, key};

/// The name of the archive's last member, which shows that the file is complete.
const TRAILER: &str = "mvm-export.json";

/// The content of the last member: the name of the snapshot in the archive.
#[derive(Serialize, Deserialize)]
struct ExportTrailer {
    name: Name,
}

impl Store {
    /// Writes a snapshot and its working set to a file, which appears only when it is complete. The
    /// file takes its key and compression from `to`, a handle on any store. The result's
    /// `stored_bytes` is the file's size.
    pub async fn export(
        &self,
        snapshot: Snapshot,
        (path, to): (&Path, &Self),
        if_taken: IfTaken,
        progress: &Progress,
    ) -> Result<Published> {
        let staged = StagedFile::new(path, if_taken)?;
        let file = staged.with(File::try_clone)?;
        let archive = Arc::new(Archive::create(path.display().to_string(), file));

        let trailer = serde_json::json!(ExportTrailer { name: snapshot.name.clone() });
        let copy = to
            .over(path, archive.clone())
            .copy_from(self, snapshot, IfTaken::Refuse, progress)
            .await?;
        archive.write(TRAILER, format!("{trailer}\n").into()).await?;
        archive.finish().await?;
        let stored_bytes = staged.with(File::metadata)?.len();
        staged.place().map(|()| Published { stored_bytes, ..copy })
    }

    /// Stores the snapshot of an exported file under `name`. The file is opened with the key of
    /// `from`, a handle on any store. Each page is verified, and on failure this store is left as
    /// it was.
    pub async fn import(
        &self,
        (path, from): (&Path, &Self),
        name: Name,
        if_taken: IfTaken,
        progress: &Progress,
    ) -> Result<Published> {
        let (object, own) = (path.display().to_string(), path.to_owned());
        let open = move || match fs::metadata(&own)?.is_file() {
            true => Archive::open(own.display().to_string(), File::open(own)?),
            false => Err(io::Error::other("it is not a regular file")),
        };
        let unreadable = |cause| Error::Invalid(format!("cannot read {object}: {cause}"));
        let (archive, is_whole) = spawn_blocking(open).await?.map_err(unreadable)?;
        let source = from.over(path, Arc::new(archive));
        if source.format_file().await?.is_none() {
            let why =
                "is not from `mvm snapshot export`, is compressed, or is cut off at its start";
            return Err(Error::Invalid(format!("{object} {why}")));
        }
        let trailer = optional(source.read(TRAILER, 0..4096).await)?.filter(|_| is_whole);
        let Some(ExportTrailer { name: own }) =
            trailer.and_then(|it| serde_json::from_slice(&it).ok())
        else {
            let why = "is cut off, or damaged; copy or export it again";
            return Err(Error::Invalid(format!("{object} {why}")));
        };
        let missing =
            || Error::Missing { object: source.object(&key::manifest(source.space(), &own)) };
        let manifest =
            source.open(&source.header(&own).await?.ok_or_else(missing)?).await?.manifest;
        source.working_set(manifest.set_key()).await?;
        // A store's first write decides for good whether it is encrypted, so verify the whole file
        // before that.
        if self.format_file().await?.is_none() {
            source.pull_maps(&manifest, progress).await?;
        }
        self.copy_from(&source, Snapshot { name, manifest }, if_taken, progress).await
    }

    /// A handle with this one's settings, whose back end is the archive.
    fn over(&self, path: &Path, archive: Arc<Archive>) -> Self {
        let config = StoreConfig { url: StoreUrl::Dir(path.to_owned()), ..self.config().clone() };
        Self::new(config, archive, self.shared_state.clone())
    }
}

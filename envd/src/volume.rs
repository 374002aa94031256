//! E2B's API for a volume's content, on a volume that is mounted in this guest. A change is synced
//! before it is answered.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::thread;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, chroot};
use percent_encoding::percent_decode;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::caller::normalize;
use crate::error::{Code, Error, Result, blocking};
use crate::{VOLUME_HEADER, entry, transfer};

/// New files belong to the default user of most sandboxes.
const DEFAULT_OWNER: u32 = 1000;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    path: String,
    depth: u32,
    force: bool,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

/// The file that a request is about.
#[derive(Clone)]
pub(crate) struct Target {
    /// Where the volume is mounted.
    root: PathBuf,
    /// The file's path for [`Target::in_volume`].
    path: PathBuf,
    options: Options,
}

impl<S: Sync> FromRequestParts<S> for Target {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let root = parts
            .headers
            .get(VOLUME_HEADER)
            .map(|it| percent_decode(it.as_bytes()).decode_utf8_lossy());
        let root = PathBuf::from(
            &*root.ok_or_else(|| Code::NotFound.error("the request names no volume"))?,
        );
        let Query::<Options>(options) =
            Query::try_from_uri(&parts.uri).map_err(|cause| Code::InvalidArgument.error(cause))?;
        if options.path.is_empty() {
            return Err(Code::InvalidArgument.error("the path is empty"));
        }
        let path = Path::new("/").join(normalize(Path::new(&options.path)));
        Ok(Self { root, path, options })
    }
}

impl Target {
    /// Calls `work` on a thread whose root is the volume, so that no link leads to the sandbox's files.
    async fn in_volume<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let target = self.clone();
        let confined = move || {
            let entered = unshare(CloneFlags::CLONE_FS).and_then(|()| chroot(&target.root));
            entered.and_then(|()| chdir("/")).map_err(io::Error::from)?;
            work(&target)
        };
        // A thread of the pool must keep its root.
        blocking(|| {
            let ended = thread::Builder::new().spawn(confined)?.join();
            ended.map_err(|_| Code::Internal.error("a thread has panicked"))?
        })
        .await
    }

    fn failure(&self) -> impl Fn(io::Error) -> Error + use<> {
        Error::at(Path::new(&self.options.path))
    }

    fn owner(&self) -> (u32, u32) {
        (self.options.uid.unwrap_or(DEFAULT_OWNER), self.options.gid.unwrap_or(DEFAULT_OWNER))
    }

    fn describe(&self, path: &Path) -> Result<Value> {
        let file = path.symlink_metadata().map_err(self.failure())?;
        let kinds = [
            (file.is_file(), "file"),
            (file.is_dir(), "directory"),
            (file.is_symlink(), "symlink"),
        ];
        let mut described = json!({
            "name": entry::name_of(path),
            "type": kinds.iter().find(|kind| kind.0).map_or("unknown", |kind| kind.1),
            "path": path.to_string_lossy(),
            "size": file.len(),
            "mode": file.mode() & 0o7777,
            "uid": file.uid(),
            "gid": file.gid(),
            "atime": entry::timestamp(file.atime(), file.atime_nsec()),
            "mtime": entry::timestamp(file.mtime(), file.mtime_nsec()),
            "ctime": entry::timestamp(file.ctime(), file.ctime_nsec()),
        });
        if let Ok(target) = path.read_link() {
            described["target"] = target.to_string_lossy().into();
        }
        Ok(described)
    }

    fn set_attributes(
        &self,
        path: &Path,
        uid: Option<u32>,
        gid: Option<u32>,
        mode: Option<u32>,
    ) -> Result<()> {
        chown(path, uid, gid).map_err(self.failure())?;
        let mode = mode.map(|mode| Permissions::from_mode(mode & 0o7777));
        mode.map_or(Ok(()), |mode| fs::set_permissions(path, mode)).map_err(self.failure())
    }

    fn sync(&self) -> Result<()> {
        Ok(nix::unistd::syncfs(File::open("/")?).map_err(io::Error::from)?)
    }
}

pub(crate) async fn stat(target: Target) -> Result<Json<Value>> {
    target.in_volume(move |target| target.describe(&target.path).map(Json)).await
}

pub(crate) async fn update(
    target: Target,
    Json(Options { uid, gid, mode, .. }): Json<Options>,
) -> Result<Json<Value>> {
    target
        .in_volume(move |target| {
            target.set_attributes(&target.path, uid, gid, mode)?;
            target.sync().and_then(|()| target.describe(&target.path)).map(Json)
        })
        .await
}

pub(crate) async fn remove(target: Target) -> Result<StatusCode> {
    if target.path.parent().is_none() {
        return Err(Code::InvalidArgument.error("a volume's root cannot be removed"));
    }
    target
        .in_volume(move |target| {
            entry::remove(&target.path).map_err(target.failure()).and_then(|()| target.sync())
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn list(target: Target) -> Result<Json<Value>> {
    target
        .in_volume(move |target| {
            let paths = entry::list(&target.path, target.options.depth)?;
            Ok(Json(paths.iter().filter_map(|path| target.describe(path).ok()).collect()))
        })
        .await
}

pub(crate) async fn make_folder(target: Target) -> Result<(StatusCode, Json<Value>)> {
    target
        .in_volume(move |target| {
            let ((uid, gid), path) = (target.owner(), &target.path);
            match target.options.force && (path.is_dir() || !path.exists()) {
                true => entry::create_folders(path, (uid, gid))?,
                false => fs::create_dir(path).map_err(target.failure())?,
            }
            target.set_attributes(path, Some(uid), Some(gid), target.options.mode)?;
            target.sync()?;
            Ok((StatusCode::CREATED, Json(target.describe(path)?)))
        })
        .await
}

pub(crate) async fn download(target: Target) -> Result<Response> {
    let file =
        target.in_volume(|target| File::open(&target.path).map_err(target.failure())).await?;
    transfer::send(file.into(), &target.path).await
}

/// The file appears only once it is whole, so an upload that breaks off loses no older content.
pub(crate) async fn upload(
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Value>)> {
    let content = transfer::decode(&headers, body)?;
    target
        .in_volume(move |target| {
            if target.path.is_dir() || !target.options.force && target.path.exists() {
                return Err(target.failure()(io::ErrorKind::AlreadyExists.into()));
            }
            entry::create_folders(target.path.parent().unwrap_or(&target.path), target.owner())
        })
        .await?;
    let (file, temporary) = tempfile::NamedTempFile::new_in(&target.root)?.into_parts();
    transfer::copy(content, file).await?.sync_all().await?;
    let whole = Path::new("/").join(entry::name_of(&temporary));
    target
        .in_volume(move |target| {
            let ((uid, gid), mode) = (target.owner(), target.options.mode.unwrap_or(0o644));
            target.set_attributes(&whole, Some(uid), Some(gid), Some(mode))?;
            let flags =
                if target.options.force { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
            renameat_with(CWD, &whole, CWD, &target.path, flags)
                .map_err(|it| target.failure()(it.into()))?;
            target.sync()?;
            Ok((StatusCode::CREATED, Json(target.describe(&target.path)?)))
        })
        .await
}

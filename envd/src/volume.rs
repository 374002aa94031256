//! E2B's API for a volume's content, on a volume that is mounted in this guest. A change is synced
//! before it is answered.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use percent_encoding::percent_decode;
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
    root: PathBuf,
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
        let path =
            root.join(PathBuf::from_iter(normalize(Path::new(&options.path)).iter().skip(1)));
        Ok(Self { root, path, options })
    }
}

impl Target {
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
        let inner = Path::new("/").join(path.strip_prefix(&self.root).unwrap_or(path));
        let mut described = json!({
            "name": entry::name_of(&inner),
            "type": kinds.iter().find(|kind| kind.0).map_or("unknown", |kind| kind.1),
            "path": inner.to_string_lossy(),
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
        Ok(nix::unistd::syncfs(File::open(&self.root)?).map_err(io::Error::from)?)
    }
}

pub(crate) async fn stat(target: Target) -> Result<Json<Value>> {
    blocking(move || target.describe(&target.path).map(Json)).await
}

pub(crate) async fn update(
    target: Target,
    Json(Options { uid, gid, mode, .. }): Json<Options>,
) -> Result<Json<Value>> {
    blocking(move || {
        target.set_attributes(&target.path, uid, gid, mode)?;
        target.sync().and_then(|()| target.describe(&target.path)).map(Json)
    })
    .await
}

pub(crate) async fn remove(target: Target) -> Result<StatusCode> {
    if target.path == target.root {
        return Err(Code::InvalidArgument.error("a volume's root cannot be removed"));
    }
    blocking(move || {
        entry::remove(&target.path).map_err(target.failure()).and_then(|()| target.sync())
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn list(target: Target) -> Result<Json<Value>> {
    blocking(move || {
        let paths = entry::list(&target.path, target.options.depth)?;
        Ok(Json(paths.iter().filter_map(|path| target.describe(path).ok()).collect()))
    })
    .await
}

pub(crate) async fn make_folder(target: Target) -> Result<(StatusCode, Json<Value>)> {
    blocking(move || {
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
    transfer::send(&target.path).await
}

/// The file appears only once it is whole, so an upload that breaks off loses no older content.
pub(crate) async fn upload(
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Value>)> {
    let (content, opener) = (transfer::decode(&headers, body)?, target.clone());
    let (file, temporary) = blocking(move || {
        if opener.path.is_dir() || !opener.options.force && opener.path.exists() {
            return Err(opener.failure()(io::ErrorKind::AlreadyExists.into()));
        }
        let folder = opener.path.parent().unwrap_or(&opener.root);
        entry::create_folders(folder, opener.owner())?;
        Ok(tempfile::NamedTempFile::new_in(folder).map_err(opener.failure())?.into_parts())
    })
    .await?;
    transfer::copy(content, file).await?.sync_all().await?;
    blocking(move || {
        let ((uid, gid), mode) = (target.owner(), target.options.mode.unwrap_or(0o644));
        target.set_attributes(&temporary, Some(uid), Some(gid), Some(mode))?;
        match target.options.force {
            true => temporary.persist(&target.path),
            false => temporary.persist_noclobber(&target.path),
        }
        .map_err(|failure| target.failure()(failure.error))?;
        target.sync()?;
        Ok((StatusCode::CREATED, Json(target.describe(&target.path)?)))
    })
    .await
}

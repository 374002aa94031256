//! The calls of the `Filesystem` service that look at and rearrange files.

use std::fs;
use std::io::ErrorKind;

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::connect::Message;
use crate::entry::{self, Names};
use crate::error::{Code, Error, Result, blocking};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PathRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub(crate) struct MoveRequest {
    source: String,
    destination: String,
}

pub(crate) async fn stat(
    caller: Caller,
    Message(request): Message<PathRequest>,
) -> Result<Json<Value>> {
    blocking(move || {
        let path = caller.resolve(&request.path);
        match path.symlink_metadata() {
            // A path through a file does not exist either.
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                Err(Error::at(&path)(ErrorKind::NotFound.into()))
            }
            _ => Ok(Json(json!({"entry": Names::read().describe(&path)?}))),
        }
    })
    .await
}

pub(crate) async fn list(
    caller: Caller,
    Message(request): Message<PathRequest>,
) -> Result<Json<Value>> {
    blocking(move || {
        let (paths, names) =
            (entry::list(&caller.resolve(&request.path), request.depth)?, Names::read());
        // A file may be removed while the folder is read.
        let entries = Value::from_iter(paths.iter().filter_map(|path| names.describe(path).ok()));
        Ok(Json(json!({"entries": entries})))
    })
    .await
}

pub(crate) async fn make_folder(
    caller: Caller,
    Message(request): Message<PathRequest>,
) -> Result<Json<Value>> {
    blocking(move || {
        let path = caller.resolve(&request.path);
        if path.is_dir() {
            return Err(Code::AlreadyExists.error(format!("{} exists already", path.display())));
        } else if path.exists() {
            return Err(Code::InvalidArgument.error(format!("{} is a file", path.display())));
        }
        entry::create_folders(&path, (caller.user.uid, caller.user.gid))?;
        Ok(Json(json!({"entry": Names::read().describe(&path)?})))
    })
    .await
}

pub(crate) async fn rename(
    caller: Caller,
    Message(request): Message<MoveRequest>,
) -> Result<Json<Value>> {
    blocking(move || {
        let [from, to] = [request.source, request.destination].map(|path| caller.resolve(&path));
        from.symlink_metadata().map_err(Error::at(&from))?;
        to.parent().map_or(Ok(()), |folder| {
            entry::create_folders(folder, (caller.user.uid, caller.user.gid))
        })?;
        match fs::rename(&from, &to) {
            // Overlayfs says so of a folder that comes from the image, too.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => Err(Code::InvalidArgument
                .error(format!("{} cannot be moved without a copy; run `mv`", from.display()))),
            moved => moved.map_err(Error::at(&to)),
        }?;
        Ok(Json(json!({"entry": Names::read().describe(&to)?})))
    })
    .await
}

pub(crate) async fn remove(
    caller: Caller,
    Message(request): Message<PathRequest>,
) -> Result<Json<Value>> {
    if request.path.is_empty() {
        return Err(Code::InvalidArgument.error("the path is empty"));
    }
    blocking(move || {
        let path = caller.resolve(&request.path);
        match entry::remove(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::at(&path)(error)),
            _ => Ok(Json(json!({}))),
        }
    })
    .await
}

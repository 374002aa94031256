//! `/files`: downloads and uploads, which are streamed.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::Query;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncWriteExt, BufWriter};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::caller::Caller;
use crate::entry::{self, METADATA_PREFIX};
use crate::error::{Code, Error, Result, blocking};

const BUFFER_SIZE: usize = 256 << 10;
const METADATA_HEADER: &str = "x-metadata-";
/// What ext4 has room for beside a file, less its own overhead.
const MAX_METADATA: usize = 3 << 10;
const MAX_FILES: usize = 10_000;

#[derive(Deserialize)]
pub(crate) struct FileQuery {
    path: Option<String>,
}

pub(crate) async fn download(caller: Caller, Query(query): Query<FileQuery>) -> Result<Response> {
    let path = caller.resolve(&query.path.unwrap_or_default());
    send(File::open(&path).await.map_err(Error::at(&path))?, &path).await
}

pub(crate) async fn send(file: File, path: &Path) -> Result<Response> {
    if file.metadata().await?.is_dir() {
        return Err(Code::InvalidArgument.error(format!("{} is a folder", path.display())));
    }
    // A browser must save the file, and not run it as a page of the gateway's.
    let name = utf8_percent_encode(&entry::name_of(path), NON_ALPHANUMERIC).to_string();
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename*=utf-8''{name}")),
    ];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, BUFFER_SIZE))).into_response())
}

/// The body is one file, or a form whose parts are files. `path` in the query names the only file.
pub(crate) async fn upload(
    caller: Caller,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>> {
    let (metadata, content) = (metadata_in(&headers)?, decode(&headers, body)?);
    let kind = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let write =
        async |path: &str, content| write(caller.resolve(path), content, &caller, &metadata).await;
    let Ok(boundary) = multer::parse_boundary(kind) else {
        let path =
            query.path.ok_or_else(|| Code::InvalidArgument.error("the query has no path"))?;
        return Ok(Json(json!([write(&path, content).await?])));
    };
    // The parser buffers all that is ready, and fails if the end is ready along with the first piece. So
    // it is given one thing each time that it is polled.
    let pieces = ReaderStream::with_capacity(content, BUFFER_SIZE);
    let pieces = stream::unfold(pieces, async |mut pieces| {
        tokio::task::yield_now().await;
        Some((pieces.next().await?, pieces))
    });
    let (mut form, mut written) = (multer::Multipart::new(pieces, boundary), Vec::new());
    while let Some(part) =
        form.next_field().await.map_err(|cause| Code::InvalidArgument.error(cause))?
    {
        if written.len() >= if query.path.is_some() { 1 } else { MAX_FILES } {
            return Err(Code::OutOfRange
                .error(format!("this upload takes at most {} files", written.len())));
        }
        let path = query.path.clone().or_else(|| part.file_name().map(unescape));
        let path = path.ok_or_else(|| Code::InvalidArgument.error("a part has no file name"))?;
        written
            .push(write(&path, Box::pin(StreamReader::new(part.map_err(io::Error::other)))).await?);
    }
    Ok(Json(written.into()))
}

/// Undoes what a form does to a file's name: it escapes a quote, a backslash and line ends alone.
fn unescape(name: &str) -> String {
    let unescape =
        |name: String, code| name.replace(code, &percent_decode_str(code).decode_utf8_lossy());
    ["%22", "%0D", "%0A"].into_iter().fold(name.replace("\\\\", "\\"), unescape)
}

pub(crate) type Content = Pin<Box<dyn AsyncRead + Send>>;

pub(crate) fn decode(headers: &HeaderMap, body: Body) -> Result<Content> {
    let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    match headers.get(CONTENT_ENCODING).map(|it| it.as_bytes().to_ascii_lowercase()).as_deref() {
        None | Some(b"identity") => Ok(Box::pin(reader)),
        Some(b"gzip") => {
            let mut decoder = GzipDecoder::new(reader);
            decoder.multiple_members(true);
            Ok(Box::pin(decoder))
        }
        Some(_) => Err(Code::InvalidArgument.error("mvm supports only the content encoding gzip")),
    }
}

fn metadata_in(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let mut metadata = BTreeMap::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(METADATA_HEADER) {
            let value = value
                .to_str()
                .map_err(|_| Code::InvalidArgument.error(format!("{name} is not ASCII")))?;
            metadata.entry(key.to_owned()).or_insert(value.to_owned());
        }
    }
    match metadata.iter().map(|(key, value)| key.len() + value.len()).sum() {
        ..=MAX_METADATA => Ok(metadata),
        _ => Err(Code::InvalidArgument
            .error(format!("a file's metadata has at most {MAX_METADATA} bytes"))),
    }
}

/// Writes a file in place, as a program in the guest would, and replaces its metadata.
async fn write(
    path: PathBuf,
    content: Content,
    caller: &Caller,
    metadata: &BTreeMap<String, String>,
) -> Result<Value> {
    let (owner, attributes) = ((caller.user.uid, caller.user.gid), metadata.clone());
    let target = path.clone();
    let file = blocking(move || {
        target.parent().map_or(Ok(()), |folder| entry::create_folders(folder, owner))?;
        let open = || {
            let file = std::fs::File::create(&target)?;
            // A device such as /dev/null is shared, and so keeps its owner.
            if file.metadata()?.is_file() {
                fchown(&file, Some(owner.0), Some(owner.1))?;
            }
            for key in entry::metadata_of(&target).keys() {
                xattr::remove_deref(&target, format!("{METADATA_PREFIX}{key}"))?;
            }
            for (key, value) in attributes {
                xattr::set_deref(&target, format!("{METADATA_PREFIX}{key}"), value.as_bytes())?;
            }
            Ok(file)
        };
        open().map_err(Error::at(&target))
    })
    .await?;
    copy(content, file).await.map_err(Error::at(&path))?;
    let (name, path) = (entry::name_of(&path), path.to_string_lossy());
    let mut written = json!({"name": name, "type": "file", "path": path});
    if !metadata.is_empty() {
        written["metadata"] = json!(metadata);
    }
    Ok(written)
}

pub(crate) async fn copy(mut content: Content, file: std::fs::File) -> io::Result<File> {
    let mut writer = BufWriter::with_capacity(BUFFER_SIZE, File::from_std(file));
    // `io::copy` would flush at each pause of the input, and a watcher would see a write for each.
    let mut pieces = ReaderStream::with_capacity(&mut content, BUFFER_SIZE);
    while let Some(piece) = pieces.try_next().await? {
        writer.write_all(&piece).await?;
    }
    writer.flush().await.map(|()| writer.into_inner())
}

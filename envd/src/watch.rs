//! Watches folders with inotify: as a stream, or as a watcher that its client polls.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::Json;
use axum::response::Response;
use nix::errno::Errno;
use nix::sys::inotify::{
    AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor,
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::caller::Caller;
use crate::connect::{Item, Message, reply_stream};
use crate::entry::Names;
use crate::error::{Code, Error, Result, blocking};
use crate::nonblocking::register;

/// How many events may wait for a client. After that the watch fails, since some would be lost.
const MAX_EVENTS: usize = 65_536;
const TYPES: [(Flags, &str); 5] = [
    (Flags::IN_CREATE.union(Flags::IN_MOVED_TO), "EVENT_TYPE_CREATE"),
    (Flags::IN_MODIFY, "EVENT_TYPE_WRITE"),
    (Flags::IN_DELETE, "EVENT_TYPE_REMOVE"),
    (Flags::IN_MOVED_FROM, "EVENT_TYPE_RENAME"),
    (Flags::IN_ATTRIB, "EVENT_TYPE_CHMOD"),
];

/// The watchers that clients poll, with the tasks that read for them. The kernel limits their number.
static WATCHERS: Mutex<BTreeMap<String, Polled>> = Mutex::new(BTreeMap::new());
type Polled = (Arc<Mutex<Watcher>>, AbortHandle);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WatcherRequest {
    watcher_id: String,
}

struct Watcher {
    inotify: Inotify,
    root: PathBuf,
    request: WatchRequest,
    /// Each watched folder's path below the root.
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// The events that the client has not had, or why the watch has failed.
    events: Result<Vec<Value>>,
}

impl Watcher {
    /// Also returns a descriptor that becomes readable with the watcher.
    async fn open(caller: Caller, request: WatchRequest) -> Result<(Self, AsyncFd<File>)> {
        let watcher = blocking(move || {
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
                .map_err(io::Error::from)?;
            let root = caller.resolve(&request.path);
            let mut watcher =
                Self { inotify, root, request, folders: HashMap::new(), events: Ok(Vec::new()) };
            watcher.add(Path::new("")).map(|_| watcher)
        })
        .await?;
        let ready = register(watcher.inotify.as_fd().try_clone_to_owned()?)?;
        Ok((watcher, ready))
    }

    /// Watches a folder. A recursive watch covers the folders in it too, and returns all that they hold.
    fn add(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let flags = TYPES.iter().fold(Flags::IN_ONLYDIR, |all, (flags, _)| all | *flags);
        let (mut found, mut pending) = (Vec::new(), vec![folder.to_owned()]);
        while let Some(folder) = pending.pop() {
            let path = self.root.join(&folder);
            match self.inotify.add_watch(&path, flags) {
                // A folder below the root may be gone again already.
                Err(Errno::ENOENT | Errno::ENOTDIR) if !self.folders.is_empty() => continue,
                watch => self
                    .folders
                    .insert(watch.map_err(|it| Error::at(&path)(it.into()))?, folder.clone()),
            };
            let entries = self.request.recursive.then(|| path.read_dir().ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let inner = folder.join(entry.file_name());
                pending
                    .extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| inner.clone()));
                found.push(inner);
            }
        }
        Ok(found)
    }

    /// Reads all that the kernel has.
    fn read(&mut self) {
        while let Ok(events) = self.inotify.read_events() {
            if let Err(error) = events.into_iter().try_for_each(|event| self.note(event)) {
                self.events = Err(error);
            }
        }
    }

    fn note(&mut self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) -> Result<()> {
        if mask.contains(Flags::IN_Q_OVERFLOW)
            || self.events.as_ref().is_ok_and(|it| it.len() >= MAX_EVENTS)
        {
            return Err(
                Code::OutOfRange.error("the watch has had too many events, and has lost some")
            );
        } else if mask.contains(Flags::IN_IGNORED) {
            self.folders.remove(&wd);
        }
        let path = self.folders.get(&wd).zip(name).map(|(folder, name)| folder.join(name));
        let Some((path, (_, kind))) = path.zip(TYPES.iter().find(|it| mask.intersects(it.0)))
        else {
            return Ok(());
        };
        let mut paths = vec![path];
        if self.request.recursive && mask.contains(Flags::IN_ISDIR) {
            let folder = paths[0].clone();
            if mask.intersects(TYPES[0].0) {
                // Files may have appeared in it before it was watched.
                paths.extend(self.add(&folder)?);
            } else if mask.contains(Flags::IN_MOVED_FROM) {
                self.folders.retain(|&watch, it| {
                    !it.starts_with(&folder) || self.inotify.rm_watch(watch).is_err()
                });
            }
        }
        let is_gone = mask.intersects(Flags::IN_DELETE | Flags::IN_MOVED_FROM);
        let names = (self.request.include_entry && !is_gone).then(Names::read);
        let event = |path: &PathBuf| {
            let entry = names.as_ref().and_then(|names| names.describe(&self.root.join(path)).ok());
            json!({"name": path.to_string_lossy(), "type": kind, "entry": entry})
        };
        self.events.iter_mut().for_each(|events| events.extend(paths.iter().map(event)));
        Ok(())
    }

    fn take(&mut self) -> Result<Vec<Value>> {
        self.read();
        self.events.as_mut().map(std::mem::take).map_err(|error| error.clone())
    }
}

pub(crate) async fn stream(
    caller: Result<Caller>,
    Message(request): Message<WatchRequest>,
) -> Response {
    let start = async {
        let ((mut watcher, ready), (sender, items)) =
            (Watcher::open(caller?, request).await?, mpsc::channel(64));
        tokio::spawn(async move {
            sender.send(Item::message(&json!({"start": {}}))).await.ok()?;
            loop {
                tokio::select! {
                    guard = ready.readable() => guard.ok()?.clear_ready(),
                    () = sender.closed() => return None,
                }
                let events = match watcher.take() {
                    Ok(events) => events,
                    Err(error) => return sender.send(Item::End(Err(error))).await.ok(),
                };
                for event in events {
                    sender.send(Item::message(&json!({"filesystem": event}))).await.ok()?;
                }
            }
        });
        Ok(items)
    };
    reply_stream(start.await, json!({"keepalive": {}}))
}

pub(crate) async fn create(
    caller: Caller,
    Message(request): Message<WatchRequest>,
) -> Result<Json<Value>> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let (watcher, ready) = Watcher::open(caller, request).await?;
    let (id, watcher) =
        (NEXT.fetch_add(1, Ordering::Relaxed).to_string(), Arc::new(Mutex::new(watcher)));
    let reader = watcher.clone();
    let task = tokio::spawn(async move {
        while let Ok(mut guard) = ready.readable().await {
            guard.clear_ready();
            reader.lock().read();
        }
    });
    WATCHERS.lock().insert(id.clone(), (watcher, task.abort_handle()));
    Ok(Json(json!({"watcherId": id})))
}

pub(crate) async fn events(Message(request): Message<WatcherRequest>) -> Result<Json<Value>> {
    let watcher = WATCHERS.lock().get(&request.watcher_id).ok_or_else(unknown)?.0.clone();
    let events = watcher.lock().take()?;
    Ok(Json(json!({"events": events})))
}

pub(crate) async fn remove(Message(request): Message<WatcherRequest>) -> Result<Json<Value>> {
    WATCHERS.lock().remove(&request.watcher_id).ok_or_else(unknown)?.1.abort();
    Ok(Json(json!({})))
}

fn unknown() -> Error {
    Code::NotFound.error("there is no such watcher")
}

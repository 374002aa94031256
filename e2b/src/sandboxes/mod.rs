//! The sandboxes. Each is one VM, which has the sandbox's id as its name.
//!
//! A sandbox's record says whether it is paused, and the VM follows: a request wakes a VM that mvm has put
//! to sleep by itself. The record is written before a VM is started or put to sleep, so that the next
//! gateway can finish either.

mod create;
mod lifecycle;
mod requests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use hyper::client::conn::http1::SendRequest;
use mvm_client::api::{Name, VmState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, watch};

pub(crate) use self::create::NewSandbox;
use crate::error::{Error, Result};
use crate::guest::GuestSetup;
use crate::ids::{Owner, Token};
use crate::network::{Egress, Ingress};
use crate::records::{RecordFolder, Records};
use crate::vms::{Size, Vms};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// Its VM is being started, and its creator has not been told of it.
    Starting,
    Running,
    Paused(Keep),
    /// It has no record any more.
    Killed,
}

/// What a pause keeps.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Keep {
    Memory,
    Files,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: Name,
    pub owner: Owner,
    pub state: State,
    pub template_id: String,
    pub template_name: Option<String>,
    pub size: Size,
    pub disk_bytes: u64,
    pub setup: GuestSetup,
    pub metadata: BTreeMap<String, String>,
    pub started: SystemTime,
    pub ends: SystemTime,
    /// The last timeout that it was given, which it gets again when a request resumes it.
    pub timeout: Duration,
    /// At its timeout it is paused in this way, or else killed.
    pub pause_on_timeout: Option<Keep>,
    pub auto_resume: bool,
    pub ingress: Ingress,
    pub egress: Egress,
    pub volumes: Vec<Mount>,
    /// What its clients present for everything, and for its ports alone.
    pub access_token: Token,
    pub traffic_token: Token,
    /// What the gateway presents to the guest, which never sees the other two.
    pub guest_token: Token,
}

/// A volume in a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub id: Name,
    pub name: String,
    pub path: String,
}

pub(crate) struct Sandbox {
    record: watch::Sender<Record>,
    /// Held for writing during a change, and for reading by whatever would wake the VM.
    change: RwLock<()>,
    /// The connections to its server that no request is using.
    idle: Mutex<Vec<SendRequest<Body>>>,
}

impl Sandbox {
    pub fn record(&self) -> watch::Ref<'_, Record> {
        self.record.borrow()
    }

    fn id(&self) -> Name {
        self.record().id.clone()
    }

    fn state(&self) -> State {
        self.record().state
    }

    fn is_visible(&self) -> bool {
        matches!(self.state(), State::Running | State::Paused(_))
    }

    fn not_found(&self) -> Error {
        Error::not_found(format!("sandbox {}", self.id()))
    }
}

pub(crate) struct Sandboxes {
    vms: Arc<Vms>,
    records: Records<Record>,
    all: Mutex<HashMap<String, Arc<Sandbox>>>,
    max_per_key: usize,
}

impl Sandboxes {
    /// Takes over the sandboxes of an earlier gateway.
    pub async fn open(
        vms: Arc<Vms>,
        folder: &RecordFolder,
        max_per_key: usize,
    ) -> Result<Arc<Self>> {
        let (records, found) = Records::<Record>::open(folder, "sandboxes")?;
        let states = vms.client.list_vms().await?.into_iter().map(|vm| (vm.name, vm.state));
        let states: HashMap<Name, VmState> = states.collect();
        let sandboxes = Arc::new(Self { vms, records, all: Mutex::default(), max_per_key });
        for mut record in found {
            let Some(&vm) = states.get(&record.id) else {
                sandboxes.records.remove(&record.id)?;
                continue;
            };
            let has_ended = vm.has_ended();
            let unfinished_pause = match record.state {
                State::Paused(keep) if !has_ended && vm != VmState::Asleep => Some(keep),
                _ => None,
            };
            record.state = match record.state {
                // A VM that has ended, as in a power cut, still has its files.
                _ if has_ended => State::Paused(Keep::Files),
                State::Paused(keep) if unfinished_pause.is_none() => State::Paused(keep),
                _ => State::Running,
            };
            let (sandboxes, sandbox) = (sandboxes.clone(), sandboxes.insert(record).0);
            sandboxes.watch_timeout(&sandbox);
            if let Some(keep) = unfinished_pause.or(has_ended.then_some(Keep::Files)) {
                sandboxes.finish_pause(&sandbox, keep).await;
            }
        }
        Ok(sandboxes)
    }

    /// Finds a sandbox whoever owns it. The caller must check a token.
    pub fn by_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.all.lock().get(id).filter(|sandbox| sandbox.is_visible()).cloned()
    }

    /// Another key's sandbox is like one that does not exist.
    pub fn get(&self, owner: &Owner, id: &str) -> Result<Arc<Sandbox>> {
        let sandbox = self.by_id(id).filter(|sandbox| sandbox.record().owner == *owner);
        sandbox.ok_or_else(|| Error::not_found(format!("sandbox {id:.64}")))
    }

    pub fn select(&self, is_wanted: impl Fn(&Record) -> bool) -> Vec<Arc<Sandbox>> {
        let all = Vec::from_iter(self.all.lock().values().cloned());
        all.into_iter()
            .filter(|sandbox| sandbox.is_visible() && is_wanted(&sandbox.record()))
            .collect()
    }

    /// The sandbox that has this volume, and the path at which it has it.
    pub fn holder_of(&self, volume: &Name) -> Option<(Arc<Sandbox>, String)> {
        let path = |it: &Record| Some(it.volumes.iter().find(|it| it.id == *volume)?.path.clone());
        let holder = self.select(|record| path(record).is_some()).pop()?;
        let path = path(&holder.record())?;
        Some((holder, path))
    }

    /// Returns the sandbox that has the record's id, and whether it is new.
    fn insert(&self, record: Record) -> (Arc<Sandbox>, bool) {
        let id = record.id.to_string();
        let sandbox = Arc::new(Sandbox {
            record: watch::Sender::new(record),
            change: RwLock::default(),
            idle: Mutex::default(),
        });
        let found = self.all.lock().entry(id).or_insert(sandbox.clone()).clone();
        let is_new = Arc::ptr_eq(&found, &sandbox);
        (found, is_new)
    }

    /// Changes a record, and writes it. The caller holds `change`.
    async fn edit(&self, sandbox: &Sandbox, edit: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = sandbox.record().clone();
        edit(&mut record);
        self.records.write(&record.id, &record).await?;
        sandbox.record.send_replace(record);
        Ok(())
    }

    /// Drops a sandbox whose VM is gone. The caller holds `change`.
    fn forget(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.record.send_modify(|record| record.state = State::Killed);
        self.all.lock().remove(sandbox.id().as_str());
        self.records.remove(&sandbox.id())
    }
}

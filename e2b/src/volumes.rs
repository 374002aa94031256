//! Volumes. Each is one of mvm's, and so has one writer at a time.
//!
//! The host never reads a guest's file system. So a request for a volume's content goes to the sandbox that
//! has it mounted, or else to a small VM that is booted for that.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use futures::StreamExt;
use mvm_client::api::{
    CreateVolume, ImageSource, ImportImage, Instance, Name, VmState, VolumeMount,
};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use crate::error::{Error, Result, if_found};
use crate::guest::{Envd, GuestSetup};
use crate::ids::{self, Owner, Token};
use crate::records::{RecordFolder, Records};
use crate::sandboxes::{Sandboxes, State};
use crate::vms::{self, Size, Vms};

const MAX_VOLUMES: usize = 1000;
const HELPER_SIZE: Size = Size { cpus: 1, memory_bytes: 192 << 20 };
const HELPER_MOUNT: &str = "/volume";
/// The helper's sleep also saves the volume to the store.
const HELPER_SLEEP_AFTER_MS: u64 = 10_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    /// It is the name of mvm's volume too.
    pub id: Name,
    pub owner: Owner,
    pub name: String,
    pub token: Token,
}

pub(crate) struct Volume {
    pub record: Record,
    /// Whether its helper VM is known to be ready. A request for its content holds this for reading.
    has_helper: Arc<RwLock<bool>>,
}

/// Keeps a volume free of its helper VM while it lives.
pub(crate) type Released = OwnedRwLockWriteGuard<bool>;

pub(crate) struct Volumes {
    vms: Arc<Vms>,
    records: Records<Record>,
    all: Mutex<BTreeMap<String, Arc<Volume>>>,
}

impl Volume {
    fn new(record: Record) -> (String, Arc<Self>) {
        (record.id.to_string(), Arc::new(Self { record, has_helper: Arc::default() }))
    }
}

impl Volumes {
    pub fn open(vms: Arc<Vms>, folder: &RecordFolder) -> Result<Self> {
        let (records, all) = Records::open(folder, "volumes")?;
        Ok(Self { vms, records, all: Mutex::new(all.into_iter().map(Volume::new).collect()) })
    }

    pub fn list(&self, owner: &Owner) -> Vec<Arc<Volume>> {
        self.all.lock().values().filter(|volume| volume.record.owner == *owner).cloned().collect()
    }

    /// Finds a volume whoever owns it. The caller must check a token.
    pub fn by_id(&self, id: &str) -> Option<Arc<Volume>> {
        self.all.lock().get(id).cloned()
    }

    /// Finds one of a key's volumes by its id or its name.
    pub fn get(&self, owner: &Owner, name: &str) -> Result<Arc<Volume>> {
        let found = self
            .list(owner)
            .into_iter()
            .find(|it| it.record.id.as_str() == name || it.record.name == name);
        found.ok_or_else(|| Error::not_found(format!("volume {name:.128}")))
    }

    pub async fn create(&self, owner: &Owner, name: String) -> Result<Arc<Volume>> {
        ids::check_name("a volume's name", &name)?;
        let record = Record {
            id: ids::random_name("e2b-volume-")?,
            owner: owner.clone(),
            name,
            token: Token::new()?,
        };
        let (id, volume) = Volume::new(record.clone());
        {
            let mut all = self.all.lock();
            let own = || all.values().filter(|other| other.record.owner == *owner);
            if own().any(|other| other.record.name == record.name) {
                return Err(Error::invalid(format!(
                    "a volume named {} exists already",
                    record.name
                )));
            } else if own().count() >= MAX_VOLUMES {
                return Err(Error::too_many(MAX_VOLUMES, "volumes"));
            }
            all.insert(id.clone(), volume.clone());
        }
        // The record comes first, so that a volume is never in the store without one.
        let create = async {
            self.records.write(&record.id, &record).await?;
            let request = CreateVolume { name: record.id.clone(), size_bytes: None };
            Ok(self.vms.client.create_volume(&request).await?)
        };
        let forget =
            |_: &Error| drop((self.all.lock().remove(&id), self.records.remove(&record.id)));
        create.await.inspect_err(forget).map(|_| volume)
    }

    pub async fn remove(&self, volume: &Volume, sandboxes: &Sandboxes) -> Result<()> {
        let (_released, id) = (self.release(volume, sandboxes).await?, &volume.record.id);
        if_found(self.vms.client.remove_volume(id, false).await)?;
        self.all.lock().remove(id.as_str());
        self.records.remove(id)
    }

    /// Frees a volume for a new sandbox, once the requests for its content have ended.
    pub async fn release(&self, volume: &Volume, sandboxes: &Sandboxes) -> Result<Released> {
        let (mut has_helper, Record { id, name, .. }) =
            (volume.has_helper.clone().write_owned().await, &volume.record);
        if let Some((holder, _)) = sandboxes.holder_of(id) {
            let message = format!(
                "the sandbox {} has the volume {name}, and mvm mounts it in one at a time",
                holder.record().id
            );
            return Err(Error::new(StatusCode::CONFLICT, message));
        }
        *has_helper = false;
        if_found(self.vms.client.stop_vm(id).await).map(|_| has_helper)
    }

    /// Passes on a request for the volume's content, which has one of the guest's `/volume` paths.
    pub async fn send(
        &self,
        volume: &Volume,
        sandboxes: &Sandboxes,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        let Record { id, token, .. } = &volume.record;
        let mut set_path = |path: &str| {
            let path = utf8_percent_encode(path, NON_ALPHANUMERIC)
                .to_string()
                .parse()
                .map_err(Error::internal)?;
            Ok::<_, Error>(request.headers_mut().insert(mvm_envd::VOLUME_HEADER, path))
        };
        let in_use = loop {
            let has_helper = volume.has_helper.clone().read_owned().await;
            if let Some((holder, path)) = sandboxes.holder_of(id) {
                let record = holder.record().clone();
                if record.state != State::Running {
                    let message = format!(
                        "the paused sandbox {} has the volume; resume or kill it",
                        record.id
                    );
                    return Err(Error::new(StatusCode::CONFLICT, message));
                }
                set_path(&path)?;
                return Ok(sandboxes.send(&holder, mvm_envd::PORT, request).await?.map(Body::new));
            } else if *has_helper {
                break has_helper;
            }
            drop(has_helper);
            let mut has_helper = volume.has_helper.write().await;
            if !*has_helper && sandboxes.holder_of(id).is_none() {
                self.start_helper(&volume.record).await?;
                *has_helper = true;
            }
        };
        set_path(HELPER_MOUNT)?;
        match (Envd { vms: &self.vms, vm: id, token }).send(request).await {
            Ok(response) => Ok(response.map(|body| {
                Body::from_stream(body.into_data_stream().inspect(move |_| _ = &in_use))
            })),
            Err(error) => {
                // The helper may have been stopped, so the next request looks for it anew.
                drop(in_use);
                *volume.has_helper.write().await = false;
                Err(error)
            }
        }
    }

    /// The helper has the volume's id as its name. One that an earlier gateway has left is used again.
    async fn start_helper(&self, Record { id, token, .. }: &Record) -> Result<()> {
        let (vms, setup) = (&*self.vms, GuestSetup::default());
        match if_found(vms.client.get_vm(id).await)?.map(|vm| vm.state) {
            Some(VmState::Running | VmState::Asleep) => return vms.start_envd(id, &[]).await,
            Some(_) => drop(vms.client.stop_vm(id).await?),
            None => {}
        }
        let instance = Instance {
            metadata_base64: vms::metadata(&setup.settings(token))?,
            sleep_after_ms: Some(HELPER_SLEEP_AFTER_MS),
            ..vms.instance(id, "volume", None)?
        };
        let mount = VolumeMount { name: id.clone(), path: HELPER_MOUNT.into(), read_only: false };
        vms.boot(&self.helper_image().await?, HELPER_SIZE, vec![mount], instance).await?;
        vms.start_envd(id, &[]).await
    }

    /// An image that holds only `mvm-envd`.
    async fn helper_image(&self) -> Result<Name> {
        let (root, program) = (tempfile::tempdir()?, tokio::fs::read(&self.vms.envd).await?);
        let name = ids::derived_name("e2b-helper-", &[&program, self.vms.store_key.as_bytes()])?;
        if if_found(self.vms.client.get_image(&name).await)?.is_none() {
            fs::copy(&self.vms.envd, root.path().join(mvm_envd::PROGRAM.trim_start_matches('/')))?;
            let source = ImageSource::Path(root.path().to_owned());
            self.vms
                .client
                .import_image(&ImportImage {
                    source,
                    name: Some(name.clone()),
                    force: true,
                    credentials: None,
                })
                .await?;
        }
        Ok(name)
    }
}

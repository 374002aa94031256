//! Starts sandboxes, from a template or as forks, and saves one as a template.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mvm_client::api::{
    CreateSnapshot, ForkVm, Instance, Name, RestoreSnapshot, TakeVm, VolumeMount,
};

use super::{Keep, Mount, Record, Sandbox, Sandboxes, State};
use crate::error::{Error, Result, if_found};
use crate::guest::Envd;
use crate::ids::{self, Owner, Token};
use crate::network::{Egress, Ingress};
use crate::templates::{Found, Version};
use crate::vms;

const ID_PREFIX: &str = "sbx";

/// A checked request for a sandbox.
pub(crate) struct NewSandbox {
    pub template: Found,
    pub timeout: Duration,
    pub pause_on_timeout: Option<Keep>,
    pub auto_resume: bool,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub network: (Ingress, Egress),
    pub volumes: Vec<Mount>,
    /// A request that is sent again has the same key, and gets the same sandbox.
    pub idempotency_key: Option<Vec<u8>>,
}

impl Sandboxes {
    pub async fn create(self: &Arc<Self>, owner: &Owner, new: NewSandbox) -> Result<Arc<Sandbox>> {
        let (Found { id: template_id, name: template_name, version }, (ingress, egress)) =
            (new.template, new.network);
        let (mut setup, now) = (version.setup.clone(), SystemTime::now());
        setup.env.extend(new.env);
        setup.env.insert("E2B_TEMPLATE_ID".to_owned(), template_id.clone());
        let record = Record {
            id: match new.idempotency_key {
                Some(key) => ids::derived_name(ID_PREFIX, &[owner.0.as_bytes(), &key])?,
                None => ids::random_name(ID_PREFIX)?,
            },
            owner: owner.clone(),
            state: State::Starting,
            template_id,
            template_name,
            size: version.size,
            disk_bytes: version.disk_bytes,
            setup,
            metadata: new.metadata,
            started: now,
            ends: now + new.timeout,
            timeout: new.timeout,
            pause_on_timeout: new.pause_on_timeout,
            auto_resume: new.auto_resume,
            ingress,
            egress,
            volumes: new.volumes,
            access_token: Token::new()?,
            traffic_token: Token::new()?,
            guest_token: Token::new()?,
        };
        let instance = self.instance(&record, &record.id)?;
        let (sandbox, is_new) = self.insert(record.clone());
        if is_new {
            let start = self.start_vm(&record, &version, instance);
            self.start_all(slice::from_ref(&sandbox), start).await?;
        }
        let _ = sandbox.record.subscribe().wait_for(|it| it.state != State::Starting).await;
        if sandbox.is_visible() { Ok(sandbox) } else { Err(sandbox.not_found()) }
    }

    /// Starts `count` copies of one instant of a sandbox, or none. Each has a private copy of its volumes.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Sandbox,
        count: u32,
        timeout: Duration,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let _running = self.keep_running(parent).await?;
        let (stem, old) = (ids::random_name(ID_PREFIX)?, parent.record().clone());
        let common = Record {
            state: State::Starting,
            ends: SystemTime::now() + timeout,
            timeout,
            volumes: Vec::new(),
            guest_token: Token::new()?,
            ..old
        };
        // With a count, the daemon numbers the names.
        let child = |number| {
            let id = if count == 1 { stem.clone() } else { ids::name(format!("{stem}-{number}"))? };
            Ok(Record {
                id,
                access_token: Token::new()?,
                traffic_token: Token::new()?,
                ..common.clone()
            })
        };
        let children = (1..=count).map(child).collect::<Result<Vec<_>>>()?;
        let request = ForkVm {
            instance: self.instance(&common, &stem)?,
            count: Some(count).filter(|&it| it > 1),
        };
        let children = Vec::from_iter(children.into_iter().map(|record| self.insert(record).0));
        let start = async { Ok(self.vms.client.fork_vm(&common.id, &request).await.map(drop)?) };
        self.start_all(&children, start).await.map(|()| children)
    }

    /// Saves a sandbox's memory and files as `snapshot`, for a template. The sandbox goes on.
    pub async fn snapshot(&self, sandbox: &Sandbox, snapshot: Name) -> Result<Version> {
        let _running = self.keep_running(sandbox).await?;
        let Record { id, size, disk_bytes, setup, .. } = sandbox.record().clone();
        let (vm, name, labels) = (id.clone(), snapshot.clone(), vms::labels("snapshot"));
        self.vms
            .client
            .create_snapshot(&CreateSnapshot { vm, name, stop: false, force: false, labels })
            .await?;
        Ok(Version {
            build_id: ids::uuid()?,
            snapshot,
            image: None,
            pool: None,
            size,
            disk_bytes,
            setup,
            sandbox: Some(id),
        })
    }

    fn instance(&self, record: &Record, name: &Name) -> Result<Instance> {
        Ok(Instance {
            metadata_base64: vms::metadata(&record.setup.settings(&record.guest_token))?,
            ttl_ms: record.ttl_ms(record.timeout),
            ..self.vms.instance(name, "sandbox", Some(&record.egress))?
        })
    }

    /// Records new sandboxes, has `start` start their VMs, and then makes them visible.
    async fn start_all(
        self: &Arc<Self>,
        sandboxes: &[Arc<Sandbox>],
        start: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let records = Vec::from_iter(sandboxes.iter().map(|sandbox| sandbox.record().clone()));
        let started = async {
            let is_own = |other: &&Arc<Sandbox>| other.record().owner == records[0].owner;
            if self.all.lock().values().filter(is_own).count() > self.max_per_key {
                return Err(Error::too_many(self.max_per_key, "sandboxes, running or paused"));
            }
            records
                .iter()
                .try_for_each(|record| self.records.write_unsynced(&record.id, record))?;
            start.await
        };
        if let Err(error) = started.await {
            for sandbox in sandboxes {
                let _ = self.kill(sandbox).await;
            }
            return Err(error);
        }
        for sandbox in sandboxes {
            // The time that the start has taken does not count against the timeout.
            let now = SystemTime::now();
            sandbox.record.send_modify(|it| {
                (it.state, it.started, it.ends) = (State::Running, now, now + it.timeout)
            });
            self.watch_timeout(sandbox);
            // The first record is enough for a restart, so no client waits for the disk.
            let (sandboxes, sandbox) = (self.clone(), sandbox.clone());
            tokio::spawn(async move {
                let _change = sandbox.change.read().await;
                if sandbox.is_visible() {
                    let _ = sandboxes.edit(&sandbox, |_| {}).await.map_err(Error::report);
                }
            });
        }
        Ok(())
    }

    async fn start_vm(&self, record: &Record, version: &Version, instance: Instance) -> Result<()> {
        let (vms, client) = (&*self.vms, &self.vms.client);
        if !record.volumes.is_empty() {
            // A volume is a disk, and a guest gets its disks when it boots.
            let image = version.image.as_ref();
            let image = image
                .ok_or_else(|| Error::unsupported("volumes with a template that is a snapshot"))?;
            let mount = |it: &Mount| VolumeMount {
                name: it.id.clone(),
                path: it.path.clone().into(),
                read_only: false,
            };
            vms.boot(image, version.size, record.volumes.iter().map(mount).collect(), instance)
                .await?;
            let envd = Envd { vms, vm: &record.id, token: &record.guest_token };
            return envd
                .start_up(
                    &record.setup,
                    &Vec::from_iter(record.volumes.iter().map(|it| &*it.path)),
                    &|_| {},
                )
                .await;
        }
        let take = TakeVm { instance };
        if let Some(pool) = &version.pool
            && if_found(client.take_from_pool(pool, &take).await)?.is_some()
        {
            return Ok(());
        }
        let request = RestoreSnapshot { instance: take.instance, ..RestoreSnapshot::default() };
        Ok(client.restore_snapshot(&version.snapshot, &request).await.map(drop)?)
    }
}

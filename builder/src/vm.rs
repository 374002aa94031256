//! The VM of one build.

use std::collections::BTreeMap;
use std::time::Duration;

use mvm_client::api::{
    AddDisk, Attach, CreateVolume, ErrorCode, ImageSource, ImportImage, Instance,
};
use mvm_client::api::{Labels, Name, Process, RunVm, UpdateVm, VolumeMount};
use mvm_client::{Client, Stream};

use crate::base::{Base, sha256};
use crate::log::Sink;
use crate::{Build, Builder, Error, Result};

/// The label of each builder, whose value is its cache's name.
const LABEL: &str = "mvm.build";
/// The sizes of the cache, and of the disk for the context. Only what is written takes space.
const CACHE_BYTES: u64 = 64 << 30;
const DISK_BYTES: u64 = 64 << 30;
/// A VM whose caller has gone before it was attached is removed after this long.
const ATTACH_TIMEOUT_MS: u64 = 600_000;
const CACHE_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct BuilderVm {
    pub client: Client,
    pub name: Name,
    /// The stream of the VM's main command, which only waits. The VM ends when this process closes the
    /// stream or dies.
    attached: Stream,
}

impl BuilderVm {
    /// Boots the VM, once no other build has the cache.
    pub async fn start(
        builder: &Builder,
        build: &Build,
        bases: &[Base],
        log: &Sink,
    ) -> Result<Self> {
        let client = &builder.client;
        let request = run_request(store_image(builder).await?, build, bases);
        match client
            .create_volume(&CreateVolume {
                name: build.cache.clone(),
                size_bytes: Some(CACHE_BYTES),
            })
            .await
        {
            Err(error) if error.code() != Some(ErrorCode::NameTaken) => return Err(error.into()),
            _ => {}
        }
        let mut is_waiting = false;
        let name = loop {
            remove_abandoned(client, &build.cache).await?;
            match client.run_vm(&request).await {
                Err(error) if error.code() == Some(ErrorCode::VolumeInUse) => {
                    if !std::mem::replace(&mut is_waiting, true) {
                        log("Waiting for another build, which has the cache");
                    }
                    tokio::time::sleep(CACHE_RETRY_DELAY).await;
                }
                started => break started?.name,
            }
        };
        let attached = client.attach_to_vm(&name, &Attach { terminal: None }).await?;
        client.update_vm(&name, &UpdateVm { ttl_ms: Some(None), ..UpdateVm::default() }).await?;
        Ok(Self { client: client.clone(), name, attached })
    }

    /// Removes the VM, and returns once the cache is saved.
    pub async fn stop(self) -> Result<()> {
        // A VM does not end while its caller is attached.
        drop(self.attached);
        Ok(self.client.stop_vm(&self.name).await.map(drop)?)
    }
}

/// Imports the image with Buildah unless the store has this version of it, and returns its name.
async fn store_image(builder: &Builder) -> Result<Name> {
    let missing = |_| Error::Invalid("the image with Buildah is missing; run `mvm setup`".into());
    // This file holds the digest of the image's files.
    let config = std::fs::read(builder.image.join("config.json")).map_err(missing)?;
    let name = builder.name_for_key(&format!("builder-{:.8}", sha256(&config)));
    match builder.client.get_image(&name).await {
        Err(error) if error.code() == Some(ErrorCode::NotFound) => {
            let (source, name) = (ImageSource::Path(builder.image.clone()), Some(name));
            let import = ImportImage { source, name, force: true, credentials: None };
            Ok(builder.client.import_image(&import).await?.info.name)
        }
        found => Ok(found?.name),
    }
}

fn run_request(image: Name, build: &Build, bases: &[Base]) -> RunVm {
    // Two names can stand for one image.
    let disks = BTreeMap::from_iter(bases.iter().map(|base| (&base.layer_id, base.name.clone())));
    let disk = |(layer, image)| AddDisk {
        image,
        mount: Some(format!("/bases/{layer}").into()),
        read_only: true,
    };
    RunVm {
        instance: Instance {
            labels: Labels([(LABEL.to_owned(), build.cache.to_string())].into()),
            // Its memory holds the secrets.
            never_save: true,
            ttl_ms: Some(ATTACH_TIMEOUT_MS),
            ..build.instance.clone()
        },
        image: Some(image),
        memory_bytes: Some(build.memory_bytes),
        cpus: Some(build.cpus),
        // The VM is never saved, so its kernel need not zero what it frees.
        cmdline: "init_on_free=0".to_owned(),
        disk_bytes: Some(DISK_BYTES),
        disks: disks.into_iter().map(disk).collect(),
        volumes: vec![VolumeMount {
            name: build.cache.clone(),
            path: "/cache".into(),
            read_only: false,
        }],
        process: Process { command: vec!["cat".to_owned()], ..Process::default() },
        attach: true,
        ..RunVm::default()
    }
}

/// Removes the VMs that interrupted builds have left.
async fn remove_abandoned(client: &Client, cache: &Name) -> Result<()> {
    for vm in client.list_matching_vms(&[format!("label={LABEL}={cache}")]).await? {
        if vm.state.has_ended() {
            // Another build may be removing it too.
            let _ = client.stop_vm(&vm.name).await;
        }
    }
    Ok(())
}

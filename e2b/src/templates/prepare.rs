//! Makes the snapshot from which a template's sandboxes start: the guest with its server running, and a
//! working set.

use std::collections::BTreeMap;

use mvm_client::api::{CreatePool, CreateSnapshot, GuestRequest, Instance, Name, Prefetch};
use mvm_client::api::{RecordSnapshot, RestoreSnapshot, UpdatePool};

use super::Version;
use crate::error::{Error, Result, if_found};
use crate::guest::{Envd, GuestSetup, OutputSink};
use crate::ids::{self, Token};
use crate::network::Egress;
use crate::vms::{self, Size, Vms};
use crate::{Options, TemplateSource};

const POOL_PREFIX: &str = "e2b-pool-";
/// A VM that an interrupted preparation has left is removed after this long.
const PREPARATION_TTL_MS: u64 = 3_600_000;

/// The request that takes a guest down the path of its first command.
fn warm_request() -> GuestRequest {
    GuestRequest::Http { port: mvm_envd::PORT, path: mvm_envd::WARM_PATH.to_owned() }
}

/// Stores the snapshot under the name `snapshot`, which its VM has too.
pub(super) async fn prepare(
    vms: &Vms,
    (source, size): (&TemplateSource, Size),
    setup: &GuestSetup,
    snapshot: &Name,
    output: OutputSink<'_>,
) -> Result<()> {
    let (vm, token, client) = (snapshot, Token::new()?, &vms.client);
    // An interrupted preparation may have left one.
    if_found(client.stop_vm(vm).await)?;
    let instance = Instance {
        metadata_base64: vms::metadata(&setup.settings(&token))?,
        ttl_ms: Some(PREPARATION_TTL_MS),
        ..vms.instance(vm, "template", Some(&Egress::default()))?
    };
    match source {
        TemplateSource::Image(image) => vms.boot(image, size, Vec::new(), instance.clone()).await?,
        TemplateSource::Snapshot(name) => {
            let request =
                RestoreSnapshot { instance: instance.clone(), ..RestoreSnapshot::default() };
            client.restore_snapshot(name, &request).await?;
        }
    }
    let save = async {
        Envd { vms, vm, token: &token }.start_up(setup, &[], output).await?;
        // After one command, the shell and its files are in the snapshot's memory.
        let timeout_ms = vms.ready_timeout_ms;
        client.ask_vm(vm, &mvm_client::api::Ask { request: warm_request(), timeout_ms }).await?;
        let (vm, name, labels) = (vm.clone(), snapshot.clone(), vms::labels("template"));
        client
            .create_snapshot(&CreateSnapshot { vm, name, stop: true, force: true, labels })
            .await?;
        let instance = Instance { name: None, ttl_ms: None, ..instance };
        client
            .record_snapshot(
                snapshot,
                &RecordSnapshot { instance, request: warm_request(), timeout_ms },
            )
            .await?;
        Ok(())
    };
    let saved = save.await;
    if saved.is_err() {
        let _ = (client.stop_vm(vm).await, client.remove_snapshot(snapshot, false).await);
    }
    saved
}

/// Describes a snapshot in which the server is running.
pub(super) async fn describe(
    vms: &Vms,
    snapshot: Name,
    image: Option<Name>,
    setup: GuestSetup,
) -> Result<Version> {
    let details = vms.client.get_snapshot(&snapshot).await?;
    let size =
        Size { cpus: details.cpus.unwrap_or(1).into(), memory_bytes: details.info.memory_bytes };
    // The writable layer follows the image.
    let disk_bytes = details.disks.get(1).map_or(0, |disk| disk.size_bytes);
    Ok(Version {
        build_id: ids::uuid()?,
        snapshot,
        image,
        pool: None,
        size,
        disk_bytes,
        setup,
        sandbox: None,
    })
}

/// Prepares the operator's templates and their pools, unless an earlier run has. Removes its other pools.
pub(crate) async fn prepare_shared(
    vms: &Vms,
    options: &Options,
) -> Result<BTreeMap<String, Version>> {
    let program = std::fs::read(&vms.envd);
    let program = program
        .map_err(|cause| Error::internal(format!("cannot read {}: {cause}", vms.envd.display())))?;
    let mut shared = BTreeMap::new();
    for (name, source) in &options.templates {
        let (name, size) = (
            name.to_ascii_lowercase(),
            Size { cpus: options.cpus, memory_bytes: options.memory_bytes },
        );
        ids::check_name("a template's name", &name)?;
        let prepared = async {
            let mut version = prepare_once(vms, (source, size), &program).await?;
            if options.pool > 0 {
                let pool = ids::derived_name(POOL_PREFIX, &[name.as_bytes()])?;
                fill_pool(vms, &pool, &version.snapshot, options.pool).await?;
                version.pool = Some(pool);
            }
            Ok(version)
        };
        let failed =
            |error: Error| Error::invalid(format!("the template {name}: {}", error.into_detail()));
        if shared.insert(name.clone(), prepared.await.map_err(failed)?).is_some() {
            return Err(Error::invalid(format!("there are two templates named {name}")));
        }
    }
    for pool in vms.client.list_pools().await? {
        let is_wanted = shared.values().any(|version| version.pool.as_ref() == Some(&pool.name));
        if pool.name.as_str().starts_with(POOL_PREFIX) && !is_wanted {
            vms.client.remove_pool(&pool.name).await?;
        }
    }
    Ok(shared)
}

/// The snapshot's name follows from all that goes into it, so the hosts of one store share it.
async fn prepare_once(
    vms: &Vms,
    (source, size): (&TemplateSource, Size),
    program: &[u8],
) -> Result<Version> {
    let (input, image) = match source {
        TemplateSource::Snapshot(name) => {
            (vms.client.get_snapshot(name).await?.info.id.to_string(), None)
        }
        TemplateSource::Image(name) => {
            let id = vms.client.get_image(name).await?.id;
            (format!("{id} {} {}", size.cpus, size.memory_bytes), Some(name.clone()))
        }
    };
    let (snapshot, setup) = (
        ids::derived_name("e2b-shared-", &[input.as_bytes(), program, vms.store_key.as_bytes()])?,
        GuestSetup::default(),
    );
    let old = if_found(vms.client.get_snapshot(&snapshot).await)?;
    if old.is_none_or(|old| old.incompatibility.is_some() || old.working_set.is_none()) {
        tracing::info!(%snapshot, "preparing a template");
        prepare(vms, (source, size), &setup, &snapshot, &|_| {}).await?;
    }
    describe(vms, snapshot, image, setup).await
}

async fn fill_pool(vms: &Vms, pool: &Name, snapshot: &Name, size: u32) -> Result<()> {
    let snapshot = snapshot.clone();
    match if_found(vms.client.get_pool(pool).await)? {
        Some(old) if (&old.snapshot, old.size) == (&snapshot, size) => {}
        Some(_) => {
            vms.client
                .update_pool(
                    pool,
                    &UpdatePool { snapshot: Some(snapshot), size: Some(size), wait: true },
                )
                .await?;
        }
        None => {
            let request = CreatePool {
                name: pool.clone(),
                snapshot,
                size,
                warm: Some(warm_request()),
                timeout_ms: vms.ready_timeout_ms,
                fault_timeout_ms: None,
                prefetch: Prefetch::default(),
                wait: true,
            };
            vms.client.create_pool(&request).await?;
        }
    }
    Ok(())
}

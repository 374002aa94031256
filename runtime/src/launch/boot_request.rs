//! Checks a request to boot a VM, and turns it into the agent's settings.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use mvm_agent::protocol::{Boot, Command, HealthCheck, Mount};
use mvm_api::{Process, RestartPolicy, RunVm};
use mvm_image::Image;
use mvm_vmm::{MAX_DISK_BYTES, MAX_DISKS};

use crate::disks::MIN_DISK;
use crate::error::{Error, Result};
use crate::network::local;

pub(super) const DEFAULT_DISK: u64 = 10 << 30;
/// How many disks a user can add. The image, its writable layer and the kernel's modules take three.
const MAX_ADDED_DISKS: usize = MAX_DISKS - 3;

/// Refuses options that contradict each other, or are out of range.
pub(super) fn check(request: &RunVm) -> Result<(), String> {
    let volumes = || request.volumes.iter();
    let mounts = || {
        let disks = request.disks.iter().filter_map(|disk| disk.mount.as_deref());
        let folders = request.folders.iter().map(|folder| &*folder.path);
        disks.chain(folders).chain(volumes().map(|volume| &*volume.path))
    };
    let probes =
        usize::from(request.ready_port.is_some()) + usize::from(request.ready_cmd.is_some());
    let checks = probes + usize::from(request.ready_line.is_some());
    let needs_agent = request.process != Process::default()
        || request.entrypoint.is_some()
        || request.disk_bytes.is_some()
        || request.attach
        || request.ready_cmd.is_some()
        || mounts().next().is_some();
    let is_mount_point = |path: &Path| path.is_absolute() && path.file_name().is_some();
    Err(if request.image.is_none() && request.kernel.is_none() {
        "give an image, or a kernel".to_owned()
    } else if request.image.is_none() && needs_agent {
        "a command, its settings such as -e, -v, --disk-size, a disk's mount point and --ready-cmd all need an image"
            .to_owned()
    } else if request.image.is_some() && request.initrd.is_some() {
        "an image boots with mvm's own initramfs, and takes no --initrd".to_owned()
    } else if checks > 1 {
        "give only one of --ready-line, --ready-port and --ready-cmd".to_owned()
    } else if checks > 0 && request.attach {
        "a readiness check for an image needs -d".to_owned()
    } else if request.ready_port == Some(0) {
        "a guest has no port 0".to_owned()
    } else if !(MIN_DISK..=MAX_DISK_BYTES).contains(&request.disk_bytes.unwrap_or(DEFAULT_DISK)) {
        format!(
            "the disk size must lie between {} MiB and {} GiB",
            MIN_DISK >> 20,
            MAX_DISK_BYTES >> 30
        )
    } else if request.disks.len() + request.folders.len() + request.volumes.len() > MAX_ADDED_DISKS
    {
        format!("at most {MAX_ADDED_DISKS} disks, folders and volumes can be added")
    } else if request.attach && request.instance.restart.is_some_and(|it| it != RestartPolicy::No) {
        "--restart needs -d".to_owned()
    } else if let Some(path) = first_repeated(mounts()) {
        format!("two disks or volumes cannot both be mounted on {path:?}")
    } else if let Some(name) = first_repeated(volumes().map(|volume| &volume.name)) {
        format!("the volume {name} is given twice")
    } else if let Some(path) = mounts().find(|path| !is_mount_point(path)) {
        format!("a disk cannot be mounted on {path:?}; give an absolute path other than /")
    } else if request.image.is_none() {
        return local::check_without_agent(&request.instance, request.ready_port.is_some());
    } else {
        return Ok(());
    })
}

fn first_repeated<T: Copy + Ord>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = BTreeSet::new();
    items.find(|&item| !seen.insert(item))
}

/// What the agent is to mount and run. The request overrides the image's settings as in Docker.
pub(super) fn agent_boot(image: &Image, request: &RunVm) -> Result<Boot> {
    let Some(config) = &image.config else {
        return Err(Error::Invalid(format!(
            "{} is a raw disk, and no image to run; use it with --disk",
            image.name
        )));
    };
    let Process { command, env, workdir, user } = &request.process;
    let cmd =
        if command.is_empty() && request.entrypoint.is_none() { &config.cmd } else { command };
    let arguments = [&request.entrypoint.as_ref().unwrap_or(&config.entrypoint)[..], cmd].concat();
    if arguments.is_empty() && request.attach {
        return Err(Error::Invalid(format!(
            "the image {} has no command; give one after --, or use -d",
            image.name
        )));
    }
    let own = config.env.iter().filter_map(|pair| pair.split_once('='));
    let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let folder = Path::new("/").join(config.working_dir.as_deref().unwrap_or_default());
    let main = Command {
        arguments,
        environment: own.chain(env.clone()).collect(),
        folder: Some(workdir.as_ref().map_or(folder.clone(), |given| folder.join(given))),
        user: user.clone().or(config.user.clone()),
    };
    let mounts = request.disks.iter().map(|disk| Mount {
        path: disk.mount.clone(),
        read_only: disk.read_only,
        is_volume: false,
    });
    let folders = request.folders.iter().map(|folder| Mount {
        path: Some(folder.path.clone()),
        read_only: true,
        is_volume: false,
    });
    let volumes = request.volumes.iter().map(|volume| Mount {
        path: Some(volume.path.clone()),
        read_only: volume.read_only,
        is_volume: true,
    });
    let health_check = config.healthcheck.as_ref().map(|check| HealthCheck {
        arguments: check.command.clone(),
        interval: Duration::from_millis(check.interval_ms),
        timeout: Duration::from_millis(check.timeout_ms),
        start_period: Duration::from_millis(check.start_period_ms),
        start_interval: Duration::from_millis(check.start_interval_ms),
        retries: check.retries,
    });
    Ok(Boot {
        mounts: mounts.chain(folders).chain(volumes).collect(),
        main,
        image_config: serde_json::json!(config).to_string(),
        stop_signal: config.stop_signal.clone(),
        volumes: config.volumes.iter().map(|path| Path::new("/").join(path)).collect(),
        health_check,
    })
}

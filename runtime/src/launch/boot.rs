//! Boots a VM from a kernel or an image.

use std::path::Path;
use std::time::Duration;

use mvm_agent::protocol::{Boot, Command, HealthCheck, Mount, Probe};
use mvm_api::{Name, Process, RunVm};
use mvm_image::Image;
use mvm_linux::Kernel;
use mvm_snapshotter::{Layout, apply_template};
use mvm_store::{ContentHash, MapRoot, PAGE_SIZE, Store};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::{BalloonSettings, BootProtocol, DeviceConfig, DiskChanges, DiskFiles, RateLimits};
use mvm_vmm::{DiskShape, MAX_DISK_BYTES, MAX_DISKS, MachineConfig, Source};
use parking_lot::Mutex;
use regex::bytes::Regex;
use tokio::task::spawn_blocking;

use super::Launcher;
use super::boot_files::{self, Initrd};
use super::instance::InstanceSettings;
use super::load::MachineTemplate;
use super::ready::{ReadyCheck, Startup};
use super::start::{Cancelled, MachineSource, Start};
use crate::disks;
use crate::error::{Error, Result};
use crate::observer::StartKind;
use crate::record::VmSource;
use crate::stopwatch::Stopwatch;
use crate::vm::{Vm, apply_limits};

const DEFAULT_MEMORY: u64 = 512 << 20;
const DEFAULT_DISK: u64 = 10 << 30;
const MIN_DISK: u64 = 16 << 20;
/// How many disks a user can add. The image, its writable layer and the kernel's modules take three.
const MAX_ADDED_DISKS: usize = MAX_DISKS - 3;
/// The kernel's arguments for an image. It prints little, since the console is the application's log,
/// and skips its crypto self-tests, which only slow a boot down. With `init_on_free=1` it zeroes what
/// it frees, so no snapshot or clone gets that data.
const IMAGE_CMDLINE: &str = "loglevel=3 cryptomgr.notests init_on_free=1";
/// Added to the default ready timeout for each GiB of memory, which that kernel zeroes as it boots.
const ZEROING_SECONDS_PER_GIB: u64 = 4;
const BALLOON: BalloonSettings =
    BalloonSettings { pages: 0, deflate_on_oom: true, free_page_reporting: true };

impl Launcher {
    /// Boots a VM, and waits until it is ready. `store` is awaited only if the VM has an image or a disk.
    pub async fn boot(
        &self,
        store: impl Future<Output = Result<Store>>,
        request: RunVm,
        cancelled: Cancelled<'_>,
    ) -> Result<Vm> {
        let memory_bytes = request.memory_bytes.unwrap_or(DEFAULT_MEMORY);
        let config = MachineConfig::new(memory_bytes, request.cpus.unwrap_or(1))?;
        check(&request).map_err(Error::Invalid)?;
        let (has_agent, host) = (request.image.is_some(), self.settings.load()?);
        let mut settings = InstanceSettings::new(request.instance.clone(), 1, has_agent, host)?;
        if has_agent && request.instance.ready_timeout_ms.is_none() {
            let gib = config.memory_bytes() >> 30;
            settings.ready_timeout += Duration::from_secs(gib * ZEROING_SECONDS_PER_GIB);
        }
        let mut startup = Startup { check: ready_check(&request)?, ..Startup::default() };
        let place = self.reserve_names(request.instance.name.as_ref(), None, "vm")?.remove(0);

        let store = if has_agent || !request.disks.is_empty() { Some(store.await?) } else { None };
        let mut layout = Layout { config, memory: None, disks: Vec::new(), has_agent };
        let (mut image, mut disk_bases, mut store_reads): (_, Vec<_>, _) = Default::default();
        if let Some(store) = &store {
            (image, layout.disks) = find_disks(store, &request).await?;
            (disk_bases, store_reads) =
                self.open_bases(store, &layout, None, None, &settings.host).await?;
        }
        if let Some(image) = &image {
            let boot = agent_boot(image, &request)?;
            startup.starts_command = !request.attach && !boot.main.arguments.is_empty();
            startup.boot = Some(boot);
        }
        let own_cpu = &self.cpu.get().await?.model;
        let cpu = request.cpu_template.map(|it| apply_template(it, own_cpu)).transpose()?;
        let (guest, family, modules) =
            self.boot_source(request, image.as_ref(), layout.disks.len()).await?;
        let mut disks = disks::plan(&layout, disk_bases, Vec::new());
        if let Some((shape, inherited)) = modules {
            layout.disks.push((shape, None));
            disks.push(DiskFiles { pages: shape.pages, base: None, inherited, overlay: None });
        }
        let template = MachineTemplate {
            cpu: cpu.unwrap_or_else(|| own_cpu.clone()),
            guest,
            disks,
            source: VmSource {
                layout,
                store: store.map(|store| store.config().clone()),
                prefetch: Prefetch::default(),
                image: image.map(|image| image.name),
                family: Some(family),
                origin: None,
                parent: None,
                forked_from: None,
            },
            store_reads: Mutex::new(store_reads),
        };
        let start =
            Start { startup, cancelled, ..Start::new(MachineSource::Template(&template), place) };
        Ok(self.start_one(StartKind::Boot, start, &settings, Stopwatch::start()).await?.vm)
    }

    /// Opens the files that the VMM is to boot. Also returns a hash that is equal for equal boots,
    /// and for an image the modules disk, which is to follow the other `disks`.
    async fn boot_source(
        &self,
        request: RunVm,
        image: Option<&Image>,
        disks: usize,
    ) -> Result<(Source, ContentHash, Option<(DiskShape, DiskChanges)>)> {
        let agent = image.map(|_| Initrd::Agent(self.boot_paths.agent.clone()));
        let (initrd, cache) =
            (request.initrd.map(Initrd::File).or(agent), self.boot_paths.kernel_cache.clone());
        let kernel =
            request.kernel.map_or_else(|| Kernel::find().map(|kernel| kernel.image), Ok)?;
        let protocol = match request.boot_protocol.unwrap_or_default() {
            mvm_api::BootProtocol::Auto => BootProtocol::Auto,
            mvm_api::BootProtocol::Linux => BootProtocol::Linux,
            mvm_api::BootProtocol::Pvh => BootProtocol::Pvh,
        };
        let open = move || boot_files::open(&kernel, protocol, initrd, &cache);
        let boot_files::BootFiles { kernel, initrd, modules, mut sample } =
            spawn_blocking(open).await??;
        let disks = disks + usize::from(modules.is_some());
        sample.extend(image.iter().flat_map(|image| image.id.to_string().into_bytes()));
        let device_config = DeviceConfig {
            has_agent: image.is_some(),
            balloon: request.balloon.unwrap_or(true).then_some(BALLOON),
            limits: apply_limits(request.limits, &RateLimits::default(), disks)?,
            ..DeviceConfig::default()
        };
        let cmdline = match image {
            Some(_) => format!("{IMAGE_CMDLINE} {}", request.cmdline),
            None => request.cmdline,
        };
        let source = Source::Boot { kernel, initrd, cmdline, protocol, device_config };
        Ok((source, ContentHash::of(&sample), modules))
    }
}

/// Refuses options that contradict each other, or are out of range.
fn check(request: &RunVm) -> Result<(), String> {
    let mounts = || request.disks.iter().filter_map(|disk| disk.mount.as_deref());
    let probes =
        usize::from(request.ready_port.is_some()) + usize::from(request.ready_cmd.is_some());
    let checks = probes + usize::from(request.ready_line.is_some());
    let needs_agent = request.process != Process::default()
        || request.entrypoint.is_some()
        || request.disk_bytes.is_some()
        || request.attach
        || probes > 0
        || mounts().next().is_some();
    let is_mount_point = |path: &Path| path.is_absolute() && path.file_name().is_some();
    Err(if request.image.is_none() && request.kernel.is_none() {
        "give an image, or a kernel".to_owned()
    } else if request.image.is_none() && needs_agent {
        "a command and its settings, --disk-size, a mount point, --ready-port and --ready-cmd all need an image".to_owned()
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
    } else if request.disks.len() > MAX_ADDED_DISKS {
        format!("at most {MAX_ADDED_DISKS} disks can be added")
    } else if let Some(path) = mounts().find(|path| !is_mount_point(path)) {
        format!("a disk cannot be mounted on {path:?}; give an absolute path other than /")
    } else {
        return Ok(());
    })
}

fn ready_check(request: &RunVm) -> Result<Option<ReadyCheck>> {
    let line = request.ready_line.as_deref().map(Regex::new).transpose();
    let line = line.map_err(|error| Error::Invalid(format!("bad ready line: {error}")))?;
    let probe =
        request.ready_port.map(Probe::Port).or(request.ready_cmd.clone().map(Probe::Command));
    Ok(line.map(ReadyCheck::Line).or(probe.map(ReadyCheck::Probe)))
}

async fn find_image(store: &Store, name: &Name) -> Result<Image> {
    Ok(store.images().find(name).await?.try_into()?)
}

/// Returns the root image, if there is one, and each disk's shape with its stored map.
async fn find_disks(
    store: &Store,
    request: &RunVm,
) -> Result<(Option<Image>, Vec<(DiskShape, Option<MapRoot>)>)> {
    let stored = |image: &Image, read_only| {
        (DiskShape { pages: image.disk.pages(), read_only }, Some(image.disk.clone()))
    };
    let (mut root, mut disks) = (None, Vec::new());
    if let Some(name) = &request.image {
        let image = find_image(store, name).await?;
        let pages = request.disk_bytes.unwrap_or(DEFAULT_DISK).div_ceil(PAGE_SIZE as u64);
        let layer = DiskShape { pages: pages.try_into().unwrap_or(u32::MAX), read_only: false };
        disks.extend([stored(&image, true), (layer, None)]);
        root = Some(image);
    }
    for disk in &request.disks {
        disks.push(stored(&find_image(store, &disk.image).await?, disk.read_only));
    }
    Ok((root, disks))
}

/// What the agent is to mount and run. The request overrides the image's settings as in Docker.
fn agent_boot(image: &Image, request: &RunVm) -> Result<Boot> {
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
    let health_check = config.healthcheck.as_ref().map(|check| HealthCheck {
        arguments: check.command.clone(),
        interval: Duration::from_millis(check.interval_ms),
        timeout: Duration::from_millis(check.timeout_ms),
        start_period: Duration::from_millis(check.start_period_ms),
        start_interval: Duration::from_millis(check.start_interval_ms),
        retries: check.retries,
    });
    Ok(Boot {
        mounts: mounts.collect(),
        main,
        image_config: serde_json::json!(config).to_string(),
        stop_signal: config.stop_signal.clone(),
        volumes: config.volumes.iter().map(|path| Path::new("/").join(path)).collect(),
        health_check,
    })
}

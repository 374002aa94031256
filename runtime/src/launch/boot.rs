//! Boots a VM from a kernel or an image.

use std::time::Duration;

use mvm_agent::protocol::{Probe, Request};
use mvm_api::{Name, RunVm};
use mvm_image::Image;
use mvm_linux::Kernel;
use mvm_snapshotter::{Layout, apply_template};
use mvm_store::{ContentHash, MapRoot, PAGE_SIZE, Store};
use mvm_vmm::RateLimits;
use mvm_vmm::{BalloonSettings, BootProtocol, CpuModel, DeviceConfig, DiskChanges};
use mvm_vmm::{DiskShape, MachineConfig, Source};
use parking_lot::Mutex;
use regex::bytes::Regex;
use tokio::task::spawn_blocking;

use super::Launcher;
use super::boot_files::{self, Initrd};
use super::boot_request::{DEFAULT_DISK, agent_boot, check};
use super::instance::InstanceSettings;
use super::load::MachineTemplate;
use super::ready::{ReadyCheck, Startup};
use super::start::{Cancelled, MachineSource, Start, cancellation};
use crate::disks;
use crate::error::{Error, Result};
use crate::observer::StartKind;
use crate::record::{AttachedVolume, BootSettings, VmSource};
use crate::stopwatch::Stopwatch;
use crate::vm::{Vm, apply_limits};

const DEFAULT_MEMORY: u64 = 512 << 20;
/// The kernel's arguments for an image. It prints little, since the console is the application's log,
/// and skips its crypto self-tests, which only slow a boot down. With `init_on_free=1` it zeroes what
/// it frees, so no snapshot or clone gets that data.
const IMAGE_CMDLINE: &str = "loglevel=3 cryptomgr.notests init_on_free=1";
/// Added to the default ready timeout for each GiB of memory, which that kernel zeroes as it boots.
const ZEROING_SECONDS_PER_GIB: u64 = 4;
const BALLOON: BalloonSettings =
    BalloonSettings { pages: 0, deflate_on_oom: true, free_page_reporting: true };

/// What a VMM is to boot.
pub(super) struct BootSource {
    pub cpu: CpuModel,
    pub guest: Source,
    /// For an image: the disk with the kernel's modules, which comes last.
    pub modules: Option<(DiskShape, DiskChanges)>,
    /// The first bytes and the size of each boot file, by which VMs that booted the same files are found.
    pub sample: Vec<u8>,
}

impl Launcher {
    /// Boots a VM, and waits until it is ready. `store` may fail unless the VM needs it.
    pub async fn boot(
        &self,
        store: impl Future<Output = Result<Store>>,
        request: RunVm,
        mut cancelled: Cancelled<'_>,
    ) -> Result<Vm> {
        let memory_bytes = request.memory_bytes.unwrap_or(DEFAULT_MEMORY);
        let config = MachineConfig::new(memory_bytes, request.cpus.unwrap_or(1))?;
        check(&request).map_err(Error::Invalid)?;
        let (has_agent, host) = (request.image.is_some(), self.settings.load()?);
        let mut settings = InstanceSettings::new(request.instance.clone(), 1, has_agent, host)?;
        if has_agent {
            allow_for_zeroing(&mut settings, config);
        }
        let mut boot = boot_settings(&request);
        let mut startup = Startup { check: ready_check(&boot, 0)?, ..Startup::default() };
        let place = self.reserve_names(request.instance.name.as_ref(), None, "vm")?.remove(0);

        // A VM without disks needs its caller's store only if it is ever put to sleep.
        let needs_store =
            has_agent || !request.disks.is_empty() || request.instance.sleep_after_ms.is_some();
        let (store, sleep_store) = match store.await {
            Ok(store) if !needs_store => (None, Some(Box::new(store.config().clone()))),
            Err(_) if !needs_store => (None, None),
            store => (Some(store?), None),
        };
        let layout = Layout { config, memory: None, disks: Vec::new(), has_agent };
        let (mut source, mut image) = (VmSource::new(layout, None), None);
        let (mut claims, mut disk_bases, mut store_reads): (Vec<_>, Vec<_>, _) = Default::default();
        // The disks whose first content is on this host, by their positions.
        let mut contents = Vec::new();
        if let Some(store) = &store {
            (image, source.layout.disks) = find_disks(store, &request).await?;
            if let Some(image) = &image {
                let boot = agent_boot(image, &request)?;
                startup.starts_command = !request.attach && !boot.main.arguments.is_empty();
                startup.boot = Some(Request::Boot(boot));
            }
            let key = store.config().key.is_some().then(|| &**self.registry.record_key());
            for folder in &request.folders {
                let copy = disks::copy_host_folder(&folder.source, &self.boot_paths.scratch, key);
                let (shape, content) = tokio::select! {
                    copied = copy => copied?,
                    () = &mut cancelled => return Err(cancellation()),
                };
                contents.push((source.layout.disks.len(), content));
                source.layout.disks.push((shape, None));
            }
            for mount in request.volumes {
                let disk = source.layout.disks.len();
                source.layout.disks.push((DiskShape { pages: 0, read_only: false }, None));
                source.volumes.push(AttachedVolume { mount, disk, claim: None });
            }
            claims = self.volumes.attach(store, &mut source, place.name(), true).await?;
            (disk_bases, store_reads) =
                self.open_bases(store, &source.layout, None, None, &settings.host).await?;
        }
        let disk_count = source.layout.disks.len() + usize::from(has_agent);
        boot.limits = apply_limits(request.limits, &RateLimits::default(), disk_count)?;
        boot.kernel = Some(request.kernel.map_or_else(|| Kernel::find().map(|it| it.image), Ok)?);
        let BootSource { cpu, guest, modules, mut sample } =
            self.boot_source(&boot, has_agent).await?;
        if let Some((shape, content)) = modules {
            contents.push((source.layout.disks.len(), content));
            source.layout.disks.push((shape, None));
        }
        let mut disks = disks::plan(&source.layout, disk_bases, Vec::new());
        contents.into_iter().for_each(|(disk, content)| disks[disk].inherited = content);
        sample.extend(image.iter().flat_map(|image| image.id.to_string().into_bytes()));
        let template = MachineTemplate {
            cpu,
            guest,
            disks,
            source: VmSource {
                store: store.map(|store| store.config().clone()),
                image: image.map(|image| image.name),
                family: Some(ContentHash::of(&sample)),
                has_disk_indexes: has_agent,
                boot,
                sleep_store,
                ..source
            },
            store_reads: Mutex::new(store_reads),
            predecessor: None,
        };
        let start =
            Start { startup, cancelled, ..Start::new(MachineSource::Template(&template), place) };
        let started = self.start_one(StartKind::Boot, start, &settings, Stopwatch::start()).await;
        drop(claims);
        Ok(started?.vm)
    }

    /// Opens the files that the VMM is to boot.
    pub(super) async fn boot_source(
        &self,
        boot: &BootSettings,
        has_agent: bool,
    ) -> Result<BootSource> {
        let own_cpu = &self.cpu.get().await?.model;
        let cpu = boot.cpu_template.map(|it| apply_template(it, own_cpu)).transpose()?;
        let agent = has_agent.then(|| Initrd::Agent(self.boot_paths.agent.clone()));
        let (initrd, cache) =
            (boot.initrd.clone().map(Initrd::File).or(agent), self.boot_paths.kernel_cache.clone());
        let protocol = match boot.protocol {
            mvm_api::BootProtocol::Auto => BootProtocol::Auto,
            mvm_api::BootProtocol::Linux => BootProtocol::Linux,
            mvm_api::BootProtocol::Pvh => BootProtocol::Pvh,
        };
        let kernel = boot.kernel.clone().unwrap_or_default();
        let open = move || boot_files::open(&kernel, protocol, initrd, &cache);
        let boot_files::BootFiles { kernel, initrd, modules, sample } =
            spawn_blocking(open).await??;
        let device_config = DeviceConfig {
            has_agent,
            balloon: (!boot.has_no_balloon).then_some(BALLOON),
            limits: boot.limits.clone(),
            ..DeviceConfig::default()
        };
        let cmdline = match has_agent {
            true => format!("{IMAGE_CMDLINE} {}", boot.cmdline),
            false => boot.cmdline.clone(),
        };
        let guest = Source::Boot { kernel, initrd, cmdline, protocol, device_config };
        Ok(BootSource { cpu: cpu.unwrap_or_else(|| own_cpu.clone()), guest, modules, sample })
    }
}

/// Adds the time that an image's kernel needs to zero its memory, unless the user has set a timeout.
pub(super) fn allow_for_zeroing(settings: &mut InstanceSettings, config: MachineConfig) {
    if settings.instance.ready_timeout_ms.is_none() {
        let gib = config.memory_bytes() >> 30;
        settings.ready_timeout += Duration::from_secs(gib * ZEROING_SECONDS_PER_GIB);
    }
}

/// The request's settings, without its kernel and its limits.
fn boot_settings(request: &RunVm) -> BootSettings {
    BootSettings {
        initrd: request.initrd.clone(),
        cmdline: request.cmdline.clone(),
        protocol: request.boot_protocol.unwrap_or_default(),
        cpu_template: request.cpu_template,
        has_no_balloon: request.balloon == Some(false),
        ready_line: request.ready_line.clone(),
        ready_port: request.ready_port,
        ready_cmd: request.ready_cmd.clone(),
        ..BootSettings::default()
    }
}

/// `log_offset` is where this boot's output begins.
pub(super) fn ready_check(boot: &BootSettings, log_offset: u64) -> Result<Option<ReadyCheck>> {
    let line = boot.ready_line.as_deref().map(Regex::new).transpose();
    let line = line.map_err(|error| Error::Invalid(format!("bad ready line: {error}")))?;
    let probe = boot.ready_port.map(Probe::Port).or(boot.ready_cmd.clone().map(Probe::Command));
    Ok(line.map(|line| ReadyCheck::Line(line, log_offset)).or(probe.map(ReadyCheck::Probe)))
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

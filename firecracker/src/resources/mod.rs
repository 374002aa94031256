//! A VM's configuration, in the types of Firecracker's API.
//!
//! A snapshot's state file holds these types, so a new field needs a default.

mod balloon;
mod cpu;
mod drive;
mod limiter;
mod machine;
mod network;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mvm_vmm::{BalloonSettings, BootProtocol, CpuModel, DeviceConfig, Links, LocalServices};
use mvm_vmm::{MAX_DISKS, MAX_INTERFACES, RateLimits, Source};
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

pub use self::balloon::Balloon;
use self::cpu::CustomTemplate;
pub use self::drive::{Drive, DriveUpdate};
use self::limiter::RateLimiter;
pub use self::machine::{HugePages, MachineSettings};
pub use self::network::{Interface, InterfaceUpdate};
use crate::mmds::MmdsConfig;

/// The kernel's arguments if `boot_args` is absent. The guest then has no serial port, and loads no
/// module.
const DEFAULT_ARGS: &str = "nomodule 8250.nr_uarts=0";

/// The whole configuration, as `GET /vm/config` gives it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Resources {
    pub machine_config: MachineSettings,
    pub boot_source: Option<BootSource>,
    /// The drives, with the root device first.
    pub drives: Vec<Drive>,
    pub network_interfaces: Vec<Interface>,
    pub vsock: Option<Vsock>,
    pub balloon: Option<Balloon>,
    pub entropy: Option<Entropy>,
    #[serde(default)]
    pub cpu_config: Option<CustomTemplate>,
    #[serde(default)]
    pub mmds_config: Option<MmdsConfig>,
}

/// The body of `PUT /boot-source`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    kernel_image_path: PathBuf,
    initrd_path: Option<PathBuf>,
    boot_args: Option<String>,
}

/// The body of `PUT /vsock`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    pub guest_cid: u32,
    pub uds_path: PathBuf,
    vsock_id: Option<String>,
}

/// The body of `PUT /entropy`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    rate_limiter: Option<RateLimiter>,
}

impl Resources {
    /// As in Firecracker, a static template takes the place of a custom one.
    pub fn set_machine(&mut self, new: MachineSettings) -> Result<()> {
        new.config()?;
        self.balloon.iter().try_for_each(|it| new.balloon_pages(it.amount_mib).map(drop))?;
        self.cpu_config.take_if(|_| new.cpu_template.is_some());
        self.machine_config = new;
        Ok(())
    }

    pub fn set_cpu_config(&mut self, new: CustomTemplate) -> Result<()> {
        new.apply(CpuModel::of_host()?)?;
        (self.cpu_config, self.machine_config.cpu_template) = (Some(new), None);
        Ok(())
    }

    pub fn set_mmds_config(&mut self, new: MmdsConfig) -> Result<()> {
        new.check(|id| self.network_interfaces.iter().any(|it| it.iface_id == id))?;
        self.mmds_config = Some(new);
        Ok(())
    }

    pub fn set_boot_source(&mut self, new: BootSource) -> Result<()> {
        new.open().map(|_| self.boot_source = Some(new))
    }

    pub fn set_drive(&mut self, new: Drive) -> Result<()> {
        new.open()?;
        let mut drives = self.drives.clone();
        match drives.iter_mut().find(|old| old.drive_id == new.drive_id) {
            Some(old) => *old = new,
            None => drives.push(new),
        }
        drives.sort_by_key(|drive| !drive.is_root_device);
        ensure!(
            drives.get(1).is_none_or(|it| !it.is_root_device),
            "another drive is the root device already"
        );
        check_slots(drives.len(), self.network_interfaces.len())?;
        self.drives = drives;
        Ok(())
    }

    pub fn set_interface(&mut self, new: Interface) -> Result<()> {
        let mut interfaces = self.network_interfaces.clone();
        let mut others = interfaces.iter().filter(|old| old.iface_id != new.iface_id);
        others.try_for_each(|other| new.check_apart_from(other))?;
        new.open()?;
        match interfaces.iter_mut().find(|old| old.iface_id == new.iface_id) {
            Some(old) => *old = new,
            None => interfaces.push(new),
        }
        check_slots(self.drives.len(), interfaces.len())?;
        self.network_interfaces = interfaces;
        Ok(())
    }

    pub fn set_vsock(&mut self, new: Vsock) -> Result<()> {
        ensure!((3..u32::MAX).contains(&new.guest_cid), "guest_cid must be 3 or more");
        ensure!(
            !new.uds_path.exists(),
            "{} exists; remove it, or pick another uds_path",
            new.uds_path.display()
        );
        self.vsock = Some(new);
        Ok(())
    }

    pub fn set_balloon(&mut self, new: Balloon) -> Result<()> {
        ensure!(!new.free_page_hinting, "mvm does not support free_page_hinting");
        self.machine_config.balloon_pages(new.amount_mib)?;
        self.balloon = Some(new);
        Ok(())
    }

    /// Opens the taps. The vsock and the metadata are left to the caller.
    pub fn links(&self) -> Result<Links> {
        let open = |interface: &Interface| {
            let metadata =
                self.mmds_config.as_ref().and_then(|it| it.service_on(&interface.iface_id));
            let ((mac, tap), local) = (interface.open()?, LocalServices { lease: None, metadata });
            Ok(mvm_vmm::Interface { mac, uplink: Some(tap), local, limits: interface.limits() })
        };
        let mut interfaces = self.network_interfaces.iter().map(open);
        let mvm_vmm::Interface { mac, uplink, local, .. } =
            interfaces.next().transpose()?.unwrap_or_default();
        let more_interfaces = interfaces.collect::<Result<_>>()?;
        let entropy_limit =
            RateLimiter::limit(self.entropy.as_ref().and_then(|it| it.rate_limiter));
        Ok(Links { mac, uplink, local, more_interfaces, entropy_limit, ..Links::default() })
    }

    /// The limits of the drives and of the first network interface.
    pub fn limits(&self) -> RateLimits {
        let [to_guest, from_guest] =
            self.network_interfaces.first().map(Interface::limits).unwrap_or_default();
        let disks =
            self.drives.iter().map(|drive| RateLimiter::limit(drive.rate_limiter)).collect();
        RateLimits { disks, to_guest, from_guest }
    }

    /// Opens the boot files, and builds the VMM's CPU model, command line and device settings.
    pub fn to_boot(&self) -> Result<(CpuModel, Source)> {
        let source = self.boot_source.as_ref().context("there is no boot source")?;
        let (kernel, initrd) = source.open()?;
        let (cpu, msr_changes) = match (&self.cpu_config, self.machine_config.cpu_template) {
            (Some(custom), _) => custom.apply(CpuModel::of_host()?)?,
            (None, Some(template)) => (template.apply(CpuModel::of_host()?)?, Vec::new()),
            (None, None) => (CpuModel::of_host()?, Vec::new()),
        };
        let balloon = self.balloon.map(
            |Balloon { amount_mib, deflate_on_oom, free_page_reporting, .. }| {
                let pages = self.machine_config.balloon_pages(amount_mib);
                pages.map(|pages| BalloonSettings { pages, deflate_on_oom, free_page_reporting })
            },
        );
        let device_config = DeviceConfig {
            has_agent: false,
            balloon: balloon.transpose()?,
            limits: self.limits(),
            hides_rng: self.entropy.is_none(),
            hides_vsock: self.vsock.is_none(),
            hides_net: self.network_interfaces.is_empty(),
            more_interfaces: self.network_interfaces.len().saturating_sub(1),
            balloon_stats_interval: self.balloon.map_or(0, |it| it.stats_polling_interval_s),
            has_keyboard: true,
            msr_changes,
        };
        // What follows two dashes is for init.
        let args = format!(" {} ", source.boot_args.as_deref().unwrap_or(DEFAULT_ARGS));
        let (own, rest) = args.split_at(args.find(" -- ").unwrap_or(args.len()));
        let root = self.drives.first().and_then(Drive::root_arguments).unwrap_or_default();
        let cmdline = format!("{} {root}{rest}", own.trim()).trim().to_owned();
        Ok((
            cpu,
            Source::Boot { kernel, initrd, cmdline, protocol: BootProtocol::Auto, device_config },
        ))
    }
}

impl BootSource {
    fn open(&self) -> Result<(Fd, Option<Fd>)> {
        let kernel = open_regular(&self.kernel_image_path)?;
        mvm_vmm::check_kernel(&kernel, BootProtocol::Auto)
            .with_context(|| self.kernel_image_path.display().to_string())?;
        Ok((
            Fd::new(kernel),
            self.initrd_path.as_deref().map(open_regular).transpose()?.map(Fd::new),
        ))
    }
}

/// Opens a file for reading. It refuses anything but a regular file, since opening a FIFO would
/// block.
pub fn open_regular(path: &Path) -> Result<File> {
    let open = || {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        Ok(File::open(path)?)
    };
    open().with_context(|| format!("cannot read {}", path.display()))
}

/// Each network interface but the first takes the place of a drive.
fn check_slots(drives: usize, interfaces: usize) -> Result<()> {
    ensure!(
        interfaces <= MAX_INTERFACES,
        "mvm does not support more than {MAX_INTERFACES} network interfaces"
    );
    let most = MAX_DISKS - interfaces.saturating_sub(1);
    ensure!(
        drives <= most,
        "mvm does not support more than {most} drives with {interfaces} network interfaces"
    );
    Ok(())
}

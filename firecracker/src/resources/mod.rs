//! A VM's configuration, in the types of Firecracker's API.
//!
//! A snapshot's state file holds these types, so a new field needs a default.

mod drive;
mod limiter;
mod network;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mvm_vmm::{
    BalloonSettings, BootProtocol, DeviceConfig, MAX_DISKS, MachineConfig, PAGE_SIZE, RateLimits,
    Source,
};
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

pub use self::drive::{Drive, DriveUpdate};
use self::limiter::RateLimiter;
pub use self::network::{Interface, InterfaceUpdate};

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
    /// The network interfaces, of which mvm supports at most one.
    pub network_interfaces: Vec<Interface>,
    pub vsock: Option<Vsock>,
    pub balloon: Option<Balloon>,
    pub entropy: Option<Entropy>,
}

/// The body of `/machine-config`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineSettings {
    vcpu_count: u32,
    mem_size_mib: u32,
    #[serde(default)]
    smt: bool,
    /// It has no effect, because mvm always tracks writes.
    #[serde(default)]
    track_dirty_pages: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cpu_template: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    huge_pages: Option<String>,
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

/// The body of `PUT /balloon`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Balloon {
    pub amount_mib: u32,
    deflate_on_oom: bool,
    #[serde(default)]
    stats_polling_interval_s: u32,
    #[serde(default)]
    free_page_hinting: bool,
    #[serde(default)]
    free_page_reporting: bool,
}

/// The body of `PUT /entropy`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    rate_limiter: Option<RateLimiter>,
}

impl Default for MachineSettings {
    fn default() -> Self {
        let (smt, track_dirty_pages, cpu_template, huge_pages) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, track_dirty_pages, cpu_template, huge_pages }
    }
}

impl MachineSettings {
    pub fn config(&self) -> Result<MachineConfig> {
        Ok(MachineConfig::new(u64::from(self.mem_size_mib) << 20, self.vcpu_count)?)
    }

    /// Converts a balloon's size to pages. Fails if it is larger than the memory.
    pub fn balloon_pages(&self, amount_mib: u32) -> Result<u32> {
        ensure!(
            amount_mib <= self.mem_size_mib,
            "the balloon's amount_mib is more than mem_size_mib"
        );
        Ok(u32::try_from((u64::from(amount_mib) << 20) / PAGE_SIZE as u64)?)
    }
}

impl Resources {
    pub fn set_machine(&mut self, new: MachineSettings) -> Result<()> {
        ensure!(!new.smt, "mvm does not support smt");
        check_none("cpu_template", new.cpu_template.as_deref())?;
        check_none("huge_pages", new.huge_pages.as_deref())?;
        new.config().map(|_| self.machine_config = new)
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
        ensure!(drives.len() <= MAX_DISKS, "mvm does not support more than {MAX_DISKS} drives");
        self.drives = drives;
        Ok(())
    }

    pub fn set_interface(&mut self, new: Interface) -> Result<()> {
        let is_second = self.network_interfaces.iter().any(|old| old.iface_id != new.iface_id);
        ensure!(!is_second, "mvm does not support a second network interface");
        new.open().map(|_| self.network_interfaces = vec![new])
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
        ensure!(new.stats_polling_interval_s == 0, "mvm does not support stats_polling_interval_s");
        ensure!(!new.free_page_hinting, "mvm does not support free_page_hinting");
        self.machine_config.balloon_pages(new.amount_mib)?;
        self.balloon = Some(new);
        Ok(())
    }

    pub fn set_entropy(&mut self, new: Entropy) -> Result<()> {
        let is_limited = RateLimiter::limit(new.rate_limiter) != Default::default();
        ensure!(!is_limited, "mvm does not support a rate_limiter for entropy");
        self.entropy = Some(new);
        Ok(())
    }

    pub fn limits(&self) -> RateLimits {
        let interface = self.network_interfaces.first();
        RateLimits {
            disks: self.drives.iter().map(|drive| RateLimiter::limit(drive.rate_limiter)).collect(),
            to_guest: RateLimiter::limit(interface.and_then(|it| it.rx_rate_limiter)),
            from_guest: RateLimiter::limit(interface.and_then(|it| it.tx_rate_limiter)),
        }
    }

    /// Opens the boot files, and builds the VMM's command line and device settings.
    pub fn to_boot(&self) -> Result<Source> {
        let source = self.boot_source.as_ref().context("there is no boot source")?;
        let (kernel, initrd) = source.open()?;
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
        };
        // What follows two dashes is for init.
        let args = format!(" {} ", source.boot_args.as_deref().unwrap_or(DEFAULT_ARGS));
        let (own, rest) = args.split_at(args.find(" -- ").unwrap_or(args.len()));
        let root = self.drives.first().and_then(Drive::root_arguments).unwrap_or_default();
        let cmdline = format!("{} {root}{rest}", own.trim()).trim().to_owned();
        Ok(Source::Boot { kernel, initrd, cmdline, protocol: BootProtocol::Auto, device_config })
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

/// Refuses a setting that mvm does not support, unless it is absent or `"None"`.
pub fn check_none(field: &str, value: Option<&str>) -> Result<()> {
    let value = value.unwrap_or("None");
    ensure!(value == "None", "mvm does not support {field} {value:?}");
    Ok(())
}

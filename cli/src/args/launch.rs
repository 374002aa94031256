//! The flags of the commands that start VMs: `run`, `snapshot restore`, `fork` and `pool take`.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ipnet::Ipv4Net;
use mvm_api::{self as api, BootProtocol, CpuTemplate, Name, Port, RestartPolicy};
use mvm_wire::egress::Allow;
use mvm_wire::units::{parse_duration, parse_memory};
use regex::bytes::Regex;

use super::outbound::{Secrets, read_secrets};
use super::volume::{VolumeFlag, parse_volume};
use super::{Limits, Outbound, Process};

#[derive(Args)]
pub struct Run {
    /// A name in the store, a registry reference, an OCI layout or archive, or a root as a folder or a tar
    #[arg(required_unless_present = "kernel")]
    pub image: Option<PathBuf>,
    #[arg(hide = true, value_name = "CMD", value_parser = |_: &str| Err::<String, _>("put -- before the command"))]
    misplaced: Option<String>,
    /// The command [default: the image's]
    #[arg(last = true, value_name = "CMD", requires = "image")]
    pub command: Vec<String>,
    /// Return once the guest is ready, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// Give the command a terminal [default: if input and output are one]
    #[arg(short, long, conflicts_with = "detach")]
    pub tty: bool,
    /// Input is always passed on, so this is only for habit's sake
    #[arg(short, hide = true)]
    interactive: bool,
    #[command(flatten)]
    pub process: Process,
    /// Replace the image's entry point, and drop its arguments; it may be empty
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// The guest is ready when it prints a line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, group = "ready")]
    pub ready_line: Option<Regex>,
    /// The guest is ready when it accepts TCP connections on this port
    #[arg(long, value_name = "N", group = "ready")]
    pub ready_port: Option<u16>,
    /// The guest is ready when this succeeds in its /bin/sh
    #[arg(long, value_name = "CMD", group = "ready")]
    pub ready_cmd: Option<String>,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub instance: Instance,
}

#[derive(Args)]
#[command(next_help_heading = "The machine, which clones inherit")]
pub struct Machine {
    /// RAM, from 16M to 256G; a bare number is MiB [default: 512]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,
    /// vCPUs, from 1 to 32 [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Show no more of the CPU than x86-64-v2, -v3 or -v4, so that older hosts can restore it
    #[arg(long, value_name = "LEVEL")]
    pub cpu_template: Option<CpuTemplate>,
    /// Leave out the device through which the guest gives its free memory back
    #[arg(long)]
    pub no_balloon: bool,
    /// Room for what is written over the image, from 16M to 256G [default: 10G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub disk_size: Option<u64>,
    /// Add a copy of a raw disk image or an image in the store; MOUNT may be empty
    #[arg(long = "disk", value_name = "SOURCE:MOUNT[:ro]", value_parser = parse_disk)]
    pub disks: Vec<Disk>,
    /// Mount a volume, or with :ro a copy of a folder such as ./site; may be repeated
    #[arg(short = 'v', long = "volume", value_name = "NAME:PATH[:ro]", value_parser = parse_volume)]
    pub volume_mounts: Vec<VolumeFlag>,
    /// An x86-64 kernel, as an ELF file or a bzImage [default: the distribution's]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// How to enter it; auto takes PVH if the kernel has that entry and is not Linux [default: auto]
    #[arg(long, value_name = "auto|linux|pvh")]
    pub boot_protocol: Option<BootProtocol>,
    /// An initramfs, for a kernel without an image
    #[arg(long, value_name = "FILE", conflicts_with = "image")]
    pub initrd: Option<PathBuf>,
    /// More kernel arguments, after those for the console and for rebooting
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,
}

/// The parsed value of `--disk`.
#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub source: PathBuf,
    pub mount: Option<PathBuf>,
    pub read_only: bool,
}

#[derive(Args)]
#[command(next_help_heading = "The instance, which clones do not inherit")]
pub struct Instance {
    /// The VM's name, and its host name [default: a random one]
    #[arg(long, value_name = "VM")]
    pub name: Option<Name>,
    /// Attach a label, for `ps --filter`; may be repeated
    #[arg(short, long = "label", value_name = "K[=V]")]
    pub labels: Vec<String>,
    /// Publish a port, on loopback unless ADDR is given; HOST 0 picks a free one
    #[arg(short, long = "publish", value_name = "[ADDR:]HOST:GUEST[/udp]")]
    pub ports: Vec<Port>,
    #[command(flatten)]
    pub outbound: Outbound,
    /// With --net out, close this range of public addresses; may be repeated
    #[arg(long, value_name = "CIDR[:PORT]")]
    pub deny: Vec<Allow>,
    /// Add the file's `Header: value` lines to its HTTPS requests for the domain; may be repeated
    ///
    /// The host adds them, so the guest never has their values.
    #[arg(long = "secret", value_name = "DOMAIN=FILE", value_parser = read_secrets)]
    pub secrets: Vec<Secrets>,
    /// Serve --metadata at http://169.254.169.254 too; a guest without an image always has that
    #[arg(long)]
    pub metadata_service: bool,
    /// Attach a tap device that you have made
    #[arg(long, value_name = "NAME", conflicts_with_all = ["net", "allow"])]
    pub tap: Option<String>,
    /// The guest's address on the tap
    #[arg(long, value_name = "CIDR", requires = "tap")]
    pub ip: Option<Ipv4Net>,
    /// Its default route there
    #[arg(long, value_name = "ADDR", requires = "ip")]
    pub gateway: Option<Ipv4Addr>,
    /// Its name server there; may be repeated
    #[arg(long, value_name = "ADDR", requires = "tap")]
    pub dns: Vec<Ipv4Addr>,
    /// Stop the VM after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub ttl: Option<Duration>,
    /// Start it again when it ends: no, always, unless-stopped or on-failure[:N] [default: no]
    #[arg(long, value_name = "POLICY")]
    pub restart: Option<RestartPolicy>,
    #[command(flatten)]
    pub guest: GuestSettings,
    /// Let the guest save itself under this name, by reading /run/mvm/snapshot
    #[arg(long, value_name = "NAME")]
    pub guest_snapshot: Option<Name>,
    /// Let the guest fork itself this many times, by reading /run/mvm/fork
    #[arg(long, value_name = "N")]
    pub guest_forks: Option<u32>,
}

// A guest's metadata and timeouts. A service takes these flags too, for each of its VMs.
#[derive(Args)]
#[group(skip)]
pub struct GuestSettings {
    /// Up to 64 KiB for the guest to read in /run/mvm/metadata, or from the metadata service; - is standard input
    #[arg(long, value_name = "FILE")]
    pub metadata: Option<PathBuf>,
    /// Put the VM to sleep once it has had no client and no work for this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub sleep_after: Option<Duration>,
    /// How long the guest may take to get ready [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub ready_timeout: Option<Duration>,
    /// How long each of its hooks may take [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub hook_timeout: Option<Duration>,
    /// Stop the VM if one page takes this long [default: MVM_FAULT_TIMEOUT, config.toml, no limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub fault_timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Restore {
    /// The snapshot's name, or its id, or a unique prefix of that
    #[arg(value_name = "NAME")]
    pub snapshot: Name,
    /// Start this many clones, up to 1000; with --name VM, they are VM-1, VM-2 and so on
    #[arg(long, value_name = "N")]
    pub count: Option<u32>,
    /// Load all of the memory and the disks first, so that the guest waits for no fetch
    #[arg(long, conflicts_with_all = ["copy_working_set", "no_prefetch"])]
    pub eager: bool,
    /// Take this VM's place, with its name, ports and other settings; on failure it goes on
    #[arg(long, value_name = "VM", conflicts_with_all = ["count", "name"])]
    pub replace: Option<Name>,
    #[command(flatten)]
    pub prefetch: Prefetch,
    #[command(flatten)]
    pub instance: Instance,
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Prefetch {
    /// Give each VM its own copy of the working set: a quicker first reply, for more memory
    #[arg(long)]
    copy_working_set: bool,
    /// Fetch each page at its fault: no working set, no learning and no read-ahead
    #[arg(long)]
    no_prefetch: bool,
}

impl From<Prefetch> for api::Prefetch {
    fn from(flags: Prefetch) -> Self {
        match flags {
            Prefetch { copy_working_set: true, .. } => Self::Copy,
            Prefetch { no_prefetch: true, .. } => Self::None,
            _ => Self::Map,
        }
    }
}

#[derive(Args)]
pub struct Fork {
    pub vm: Name,
    /// Start this many children, up to 1000; with --name VM, they are VM-1, VM-2 and so on
    #[arg(long, value_name = "N")]
    pub count: Option<u32>,
    #[command(flatten)]
    pub instance: Instance,
}

/// Parses `SOURCE:MOUNT[:ro]` from the right, because the source may contain colons.
fn parse_disk(text: &str) -> Result<Disk, &'static str> {
    let (rest, read_only) = match text.rsplit_once(':') {
        Some((rest, mode)) if mode.eq_ignore_ascii_case("ro") => (rest, true),
        Some((_, mode)) if mode.eq_ignore_ascii_case("rw") => {
            return Err("the guest writes to a copy, and the source never changes; \
                        leave :rw out if a writable copy is what you want");
        }
        _ => (text, false),
    };
    match rest.rsplit_once(':').unwrap_or((rest, "")) {
        ("", _) => Err("the source is missing"),
        (source, mount) => {
            let mount = Some(mount).filter(|mount| !mount.is_empty()).map(PathBuf::from);
            Ok(Disk { source: source.into(), mount, read_only })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_read_from_the_right() {
        for (text, source, mount, read_only) in [
            ("a.img:/data", "a.img", Some("/data"), false),
            ("12:30.img:/data:RO", "12:30.img", Some("/data"), true),
            ("a.img::ro", "a.img", None, true),
            ("a.img", "a.img", None, false),
        ] {
            let expected = Disk { source: source.into(), mount: mount.map(Into::into), read_only };
            assert_eq!(parse_disk(text), Ok(expected));
        }
        assert!(parse_disk(":/data").is_err());
    }
}

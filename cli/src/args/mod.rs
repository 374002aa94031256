//! The command line, as clap definitions. Doc comments on commands and flags are the `--help` text.

mod build;
mod e2b;
mod env_file;
mod fleet;
mod guest;
mod image;
mod key;
mod launch;
mod lifecycle;
mod limits;
mod monitor;
mod outbound;
mod pool;
mod serve;
mod service;
mod snapshot;
mod store;
mod time;
mod volume;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use mvm_api::Name;
use mvm_store::{KeySource, StoreUrl};
use mvm_wire::units::{parse_duration, parse_memory};

pub use self::build::*;
pub use self::e2b::E2b;
pub use self::fleet::*;
pub use self::guest::*;
pub use self::image::*;
pub use self::key::Key;
pub use self::launch::*;
pub use self::lifecycle::*;
pub use self::limits::*;
pub use self::monitor::*;
pub use self::outbound::{NewOutbound, Outbound};
pub use self::pool::*;
pub use self::serve::*;
pub use self::service::*;
pub use self::snapshot::*;
pub use self::store::*;
pub use self::volume::{Volume, VolumeFlag};

/// Snapshot and restore for microVMs
#[derive(Parser)]
#[command(name = "mvm", version)]
pub struct Cli {
    /// A directory or s3://bucket/prefix [default: MVM_STORE, config.toml, a directory in the home]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    pub store: Option<StoreUrl>,
    /// A key file, kms:KEY or none [default: MVM_KEY, config.toml, none]
    #[arg(long, global = true, value_name = "FILE", value_parser = key::KeyParser, help_heading = "Global options")]
    pub key: Option<KeySource>,
    /// Store pages uncompressed, so that their sizes say nothing about them
    #[arg(long, global = true, help_heading = "Global options")]
    pub no_compression: bool,
    /// Print one JSON document
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Boot Linux, snapshot it, restore three clones, and show the timings
    Demo {
        /// A folder with the guest's files, from the demo that started the lab
        #[arg(long, hide = true)]
        prepared: Option<PathBuf>,
    },
    /// Say what this host can do, and the remedy for what it cannot
    Doctor,
    /// Install a guest kernel and the programs that mvm runs, on Debian or Ubuntu
    Setup {
        /// Leave out QEMU, which only `mvm lab` needs
        #[arg(long)]
        no_lab: bool,
    },
    /// Boot a VM from an image, or from a kernel
    Run(Box<Run>),
    /// Clone a running VM, with its memory and disks
    Fork(Box<Fork>),
    /// Run a command in a VM
    Exec(Exec),
    /// Copy a file or a folder into or out of a VM
    Cp {
        /// PATH or VM:PATH; FOLDER/. stands for what the folder holds
        source: OsString,
        /// VM:PATH or PATH
        target: OsString,
    },
    /// List the VMs
    Ps(Ps),
    /// Show one VM
    Inspect { vm: Name },
    /// Print a VM's output
    Logs(Logs),
    /// Show what VMs use of the CPU, the memory, the network and the disks
    Stats(Stats),
    /// Print what happens on this host, as it happens
    Events(Events),
    /// Attach to a VM's serial console, or send it a line and wait for the answer
    Console(Console),
    /// Stop a VM's vCPUs
    Pause { vm: Name },
    /// Let a paused VM go on
    Resume { vm: Name },
    /// Wait until a VM has ended, and print its exit code
    Wait { vm: Name },
    /// Change a VM's time to live, its limits, its balloon or its outbound rules
    Update(Update),
    /// End VMs, discard their writes and free their names
    Stop {
        #[arg(required = true, value_name = "VM")]
        vms: Vec<Name>,
    },
    /// End VMs' commands or send them a signal, and keep the VMs' files
    Kill(Kill),
    /// Run the commands of VMs that have ended again, on their files
    Start(Start),
    /// End VMs' commands in good order, and run them again
    Restart(Restart),
    /// Remove VMs that have ended, with their files
    Rm {
        #[arg(required = true, value_name = "VM")]
        vms: Vec<Name>,
        /// Remove them even if they run or are asleep
        #[arg(short, long)]
        force: bool,
    },
    /// Save VMs and free their memory, until they are needed again
    Sleep {
        #[arg(required = true, value_name = "VM")]
        vms: Vec<Name>,
    },
    /// Let sleeping VMs go on
    Wake {
        #[arg(required = true, value_name = "VM")]
        vms: Vec<Name>,
    },
    /// Create and manage volumes, which outlive their VMs
    #[command(subcommand)]
    Volume(Volume),
    /// Create, restore and manage snapshots
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Keep VMs of a snapshot ready, and take them
    #[command(subcommand)]
    Pool(Pool),
    /// Serve HTTP from a snapshot, with VMs that start on demand and scale to zero
    #[command(subcommand)]
    Service(Service),
    /// Serve the API of E2B's SDKs, with sandboxes that are VMs of this host
    E2b(Box<E2b>),
    /// Send each service's requests to as few of many hosts as its load allows
    Router(Router),
    /// Run one server of the shared cache, with hot chunks in memory and the others on flash
    CacheServer(CacheServer),
    /// Make an image from a Dockerfile, and with a ready check a snapshot of it
    Build(Box<Build>),
    /// Import and manage images
    #[command(subcommand)]
    Image(Image),
    /// Measure, check and collect the store
    #[command(subcommand)]
    Store(Store),
    /// Make and change the keys that encrypt snapshots and images
    #[command(subcommand)]
    Key(Key),
    /// Measure mvm on this host, by itself or beside Firecracker
    #[command(subcommand)]
    Bench(Box<mvm_bench::Bench>),
    /// Run one VM behind Firecracker's API; a link to mvm named `firecracker` does the same
    #[command(display_name = "Firecracker", version = mvm_firecracker::RELEASE)]
    Firecracker(mvm_firecracker::Options),
    /// Start `mvm firecracker` in a jail, as Firecracker's jailer does; a link named `jailer` does the same
    #[command(display_name = "Jailer", version = mvm_firecracker::RELEASE)]
    Jailer(Box<mvm_jailer::Options>),
    /// Run the daemon in the foreground; other commands start it on demand
    Serve(ServeDaemon),
    /// Say whether the daemon runs and can start VMs; this never starts it
    Health,
    /// Put the VMs to sleep, and stop the daemon and its page handler
    Shutdown {
        /// Leave the VMs running, for the next daemon to adopt
        #[arg(long)]
        keep_vms: bool,
        /// Stop every VM, and discard its memory and its files; volumes stay
        #[arg(long, conflicts_with = "keep_vms")]
        discard: bool,
    },
    /// Run a shell or a command on an emulated host with a full KVM
    Lab(Lab),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a folder
    Manpages { folder: PathBuf },
}

#[derive(Args)]
#[command(group(
    ArgGroup::new("change").required(true).multiple(true)
        .args(["ttl", "balloon", "disk_ops", "disk_bandwidth", "net_ops", "net_bandwidth"])
        .args(["net", "allow", "deny", "secret"])
))]
pub struct Update {
    pub vm: Name,
    /// Stop it this long from now, or never with `none`
    #[arg(long, value_name = "TIME", value_parser = |text: &str| or_none(text, parse_duration))]
    pub ttl: Option<OrNone<Duration>>,
    /// Ask the guest to do without this much of its memory; 0 gives it all back
    #[arg(long, value_name = "SIZE", value_parser = parse_balloon)]
    pub balloon: Option<u64>,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub outbound: NewOutbound,
}

#[derive(Args)]
pub struct Lab {
    /// The lab's RAM, which also holds all that is written in it
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, default_value = "4G")]
    pub memory: u64,
    /// Let the lab write to this folder; may be repeated
    #[arg(long = "share", value_name = "DIR")]
    pub shares: Vec<PathBuf>,
    /// Let the lab reach this TCP port of 127.0.0.1; may be repeated
    #[arg(long = "forward", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub forwards: Vec<u16>,
    /// Let this machine reach this TCP port of the lab, at 127.0.0.1; may be repeated
    #[arg(long = "publish", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub published: Vec<u16>,
    /// Give the lab's CPU XSAVE, which Firecracker needs. Boot Linux guests with `noxsave` then
    #[arg(long)]
    pub xsave: bool,
    /// Serve as the lab's first process
    #[arg(long, hide = true)]
    pub inside: bool,
    /// The command [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// The value of a flag that takes either a limit or `none`, which lifts the limit.
#[derive(Clone)]
pub struct OrNone<T>(pub Option<T>);

fn or_none<T, E>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<OrNone<T>, E> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| parse(text.trim())).transpose().map(OrNone)
}

fn parse_balloon(text: &str) -> Result<u64, String> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(0) } else { parse_memory(text) }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Parses a duration like `parse_duration`, but accepts zero too, in any unit.
fn parse_duration_or_zero(text: &str) -> Result<Duration, String> {
    let is_zero = |it: &str| it.starts_with('0') && !it.contains(|c| matches!(c, '1'..='9'));
    match is_zero(text.trim()) {
        true => parse_duration(&text.replacen('0', "1", 1)).map(|_| Duration::ZERO),
        false => parse_duration(text),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn flags_that_two_commands_share_appear_under_the_heading_of_each() {
        let cli = Cli::command();
        cli.clone().debug_assert();
        let create = cli.find_subcommand("service").unwrap().find_subcommand("create").unwrap();
        let run = cli.find_subcommand("run").unwrap();
        for (command, heading) in [(create, "Each VM"), (run, "The instance")] {
            for id in ["net", "allow", "metadata", "ready_timeout", "hook_timeout", "fault_timeout"]
            {
                let flag = command.get_arguments().find(|flag| flag.get_id() == id).unwrap();
                assert!(flag.get_help_heading().unwrap().starts_with(heading), "{id}");
            }
        }
    }
}

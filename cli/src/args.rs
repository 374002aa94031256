//! The command line. The comments here are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use mvm_service::types::parse_duration;
use mvm_store::{Name, StoreUrl};
use regex::bytes::Regex;

use crate::units::parse_memory;

/// Snapshot and restore for microVMs
#[derive(Parser)]
#[command(name = "mvm", version)]
pub struct Cli {
    /// A directory or s3://bucket/prefix [default: MVM_STORE, config.toml, a directory in the home]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    pub store: Option<StoreUrl>,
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
    /// Boot a VM
    Run(Run),
    /// List the VMs
    Ps,
    /// Show one VM
    Inspect { vm: Name },
    /// Print a VM's console output
    Logs {
        /// Keep printing until the VM ends
        #[arg(short, long)]
        follow: bool,
        vm: Name,
    },
    /// Attach to a VM's serial console, or send it a line and wait for the answer
    Console(Console),
    /// Stop a VM's vCPUs
    Pause { vm: Name },
    /// Let a paused VM go on
    Resume { vm: Name },
    /// End VMs, discard their writes and free their names
    Stop {
        #[arg(required = true, value_name = "VM")]
        vms: Vec<Name>,
    },
    /// Create, restore and manage snapshots
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Measure and check the store
    #[command(subcommand)]
    Store(Store),
    /// Run the service in the foreground; other commands start it on demand
    Serve,
    /// Stop the service, its page handler and its VMs
    Shutdown {
        /// Leave the VMs running, for the next service to adopt
        #[arg(long)]
        keep_vms: bool,
    },
    /// Run a shell or a command on an emulated host with a full KVM
    Lab(Lab),
}

#[derive(Args)]
pub struct Run {
    /// An x86-64 kernel, as an ELF file or a bzImage
    #[arg(long, value_name = "FILE")]
    pub kernel: PathBuf,
    /// An initramfs
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// More kernel arguments, after those for the console and for rebooting
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,
    /// RAM, from 16M to 256G; a bare number is MiB [default: 512]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,
    /// vCPUs, from 1 to 32 [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// The VM's name [default: a random one]
    #[arg(long, value_name = "VM")]
    pub name: Option<Name>,
    /// Return once the guest is ready, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// The guest is ready when it prints a line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub ready_line: Option<Regex>,
    /// How long to wait for that line [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "ready_line")]
    pub ready_timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Console {
    pub vm: Name,
    /// Write this text and a newline
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub send: Option<OsString>,
    /// Print the output that follows, up to a complete line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub expect: Option<Regex>,
    /// How long to wait for that line
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "60s", requires = "expect")]
    pub timeout: Duration,
}

/// Where a command takes a snapshot's name, its id or a unique prefix of that serves too.
#[derive(Subcommand)]
pub enum Snapshot {
    /// Save a VM's memory and state under a name
    Create {
        vm: Name,
        name: Name,
        /// Stop the VM, so that it does nothing that the snapshot lacks
        #[arg(long)]
        stop: bool,
        /// Replace a snapshot of that name
        #[arg(long)]
        force: bool,
        /// Attach a label; may be repeated
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
        labels: Vec<(String, String)>,
    },
    /// Start VMs from a snapshot, paging their memory in on demand
    Restore(Restore),
    /// List the snapshots, oldest first
    List {
        /// Only those with this label; may be repeated
        #[arg(long = "filter", value_name = "K=V", value_parser = parse_pair)]
        filters: Vec<(String, String)>,
    },
    /// Show one snapshot, and whether this host can restore it
    Inspect { name: Name },
    /// Remove snapshots' names; VMs that were restored from them go on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Copy a snapshot to another store
    Copy {
        name: Name,
        /// A directory or s3://bucket/prefix
        #[arg(long, value_name = "URL")]
        to: StoreUrl,
        /// Replace a snapshot of that name there
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Restore {
    /// The snapshot's name, or its id, or a unique prefix of that
    #[arg(value_name = "NAME")]
    pub snapshot: Name,
    /// The VM's name; with --count, the stem of VM-1, VM-2 and so on [default: a random one]
    #[arg(long, value_name = "VM")]
    pub name: Option<Name>,
    /// Start this many clones, up to 1000
    #[arg(long, value_name = "N")]
    pub count: Option<u32>,
    /// Load all of the memory first, so that the VM does not depend on the store
    #[arg(long)]
    pub eager: bool,
    /// Stop the VM if one page takes this long [default: MVM_FAULT_TIMEOUT, config.toml, 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub fault_timeout: Option<Duration>,
}

#[derive(Subcommand)]
pub enum Store {
    /// Show how much the store holds
    Stats,
    /// Check that every snapshot is whole
    Verify {
        /// Also read every byte, and check it against its hash
        #[arg(long)]
        deep: bool,
    },
}

#[derive(Args)]
pub struct Lab {
    /// The lab's RAM, which also holds all that is written in it
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, default_value = "4G")]
    pub memory: u64,
    /// Let the lab write to this folder; may be repeated
    #[arg(long = "share", value_name = "DIR")]
    pub shares: Vec<PathBuf>,
    /// Serve as the lab's first process
    #[arg(long, hide = true)]
    pub inside: bool,
    /// The command [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

//! The arguments of `mvm snapshot`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use mvm_api::Name;
use mvm_store::{KeySource, StoreUrl};
use mvm_wire::units::parse_duration;

use super::key::KeyParser;
use super::{GuestRequest, Instance, Restore, parse_duration_or_zero, parse_pair};

/// Where a command takes a snapshot's name, its id or a unique prefix of that serves too.
#[derive(Subcommand)]
pub enum Snapshot {
    /// Save a VM's memory, disks and state under a name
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
    /// Start VMs from a snapshot, paging them in on demand
    Restore(Box<Restore>),
    /// Send a throwaway clone a request, and store the pages that it touched for restores to prefetch
    #[command(group(ArgGroup::new("request").required(true)))]
    Record {
        #[arg(id = "snapshot", value_name = "NAME")]
        name: Name,
        #[command(flatten)]
        request: Box<GuestRequest>,
        #[command(flatten)]
        instance: Box<Instance>,
    },
    /// Fetch a snapshot into this host's cache
    Pull {
        name: Name,
        /// Only its working set
        #[arg(long)]
        working_set: bool,
    },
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
        /// Remove an encrypted one without its key
        #[arg(long)]
        force: bool,
    },
    /// Copy a snapshot to another store
    Copy {
        name: Name,
        /// A directory or s3://bucket/prefix
        #[arg(long, value_name = "URL")]
        to: StoreUrl,
        #[command(flatten)]
        target: TargetOptions,
    },
    /// Write a snapshot to one self-contained file, or one of Firecracker's to its two
    Export {
        name: Name,
        #[arg(required_unless_present = "firecracker_state")]
        file: Option<PathBuf>,
        #[command(flatten)]
        firecracker: FirecrackerFiles,
        #[command(flatten)]
        target: TargetOptions,
    },
    /// Store the snapshot of an exported file, or one of Firecracker's
    #[command(allow_missing_positional = true)]
    Import {
        #[arg(required_unless_present = "firecracker_state")]
        file: Option<PathBuf>,
        name: Name,
        #[command(flatten)]
        firecracker: FirecrackerFiles,
        /// The memory file is a diff, which follows this snapshot
        #[arg(long, value_name = "NAME", requires = "firecracker_memory", conflicts_with = "file")]
        parent: Option<Name>,
        #[command(flatten)]
        target: TargetOptions,
    },
    /// Page an imported snapshot into Firecracker on demand, until that exits
    Serve(ServeSnapshot),
    /// Show how much of the memory and of each disk differs between two snapshots
    Diff { a: Name, b: Name },
    /// Give a snapshot a second name
    Tag {
        name: Name,
        new: Name,
        /// Add a label under the new name; may be repeated
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
        labels: Vec<(String, String)>,
        /// Replace a snapshot of that name
        #[arg(long)]
        force: bool,
    },
    /// Remove the snapshots that have a label, but for the newest or the young ones
    #[command(group(ArgGroup::new("policy").required(true).multiple(true)))]
    Prune {
        /// Only those with this label, and no tag that merely inherited it; may be repeated
        #[arg(long = "filter", value_name = "K=V", value_parser = parse_pair, required = true)]
        filters: Vec<(String, String)>,
        /// Keep so many of the newest, whatever their age
        #[arg(long, value_name = "N", group = "policy")]
        keep: Option<usize>,
        /// Keep those that are younger
        #[arg(long, value_name = "TIME", value_parser = parse_duration_or_zero, group = "policy")]
        older_than: Option<Duration>,
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
#[group(conflicts_with_all = ["file", "to_key"])]
pub struct FirecrackerFiles {
    /// Firecracker's `snapshot_path`
    #[arg(long, value_name = "FILE", requires = "firecracker_memory")]
    pub firecracker_state: Option<PathBuf>,
    /// Its `mem_file_path`
    #[arg(long, value_name = "FILE", requires = "firecracker_state")]
    pub firecracker_memory: Option<PathBuf>,
}

#[derive(Args)]
pub struct ServeSnapshot {
    pub name: Name,
    /// Listen here, for Firecracker's `backend_path`. It appears when all is ready.
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// Write the state here, for its `snapshot_path`
    #[arg(long, value_name = "FILE")]
    pub state_out: PathBuf,
    /// Replace that file, if it holds anything else
    #[arg(long)]
    pub force: bool,
    /// Store the pages that the VM touches, for later ones to prefetch
    #[arg(long, conflicts_with_all = ["keep", "no_prefetch"])]
    pub record: bool,
    /// Fetch each page at its fault: no working set, no learning and no read-ahead
    #[arg(long)]
    pub no_prefetch: bool,
    /// Go on when the last VM has ended, and keep its pages for the next
    #[arg(long)]
    pub keep: bool,
    /// End a VM if one page takes this long [default: MVM_FAULT_TIMEOUT, config.toml, no limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub fault_timeout: Option<Duration>,
}

#[derive(Args)]
pub struct TargetOptions {
    /// Encrypt what is written with another key, or with none [default: --key]
    #[arg(long, value_name = "FILE", value_parser = KeyParser)]
    pub to_key: Option<KeySource>,
    /// Replace what has that name
    #[arg(long)]
    pub force: bool,
}

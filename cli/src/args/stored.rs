use std::path::PathBuf;

use clap::{ArgGroup, Subcommand};
use mvm_store::{Name, StoreUrl};

use super::{GuestRequest, Instance, Restore, parse_pair};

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

#[derive(Subcommand)]
pub enum Image {
    /// Fetch an image from a registry, with Docker's credentials
    Pull {
        #[arg(value_name = "REF")]
        reference: String,
        /// Its name in the store [default: one made from REF]
        #[arg(long)]
        name: Option<Name>,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// Import an OCI layout, an OCI or `docker save` archive, or a root as a folder or a tar
    Import {
        path: PathBuf,
        name: Name,
        /// Import a raw disk image, for use with --disk
        #[arg(long)]
        raw: bool,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// Turn a VM's files into an image
    Commit {
        vm: Name,
        name: Name,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// List the images, oldest first
    List,
    /// Remove images' names; their VMs and snapshots go on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
}

#[derive(Subcommand)]
pub enum Store {
    /// Show how much the store holds
    Stats,
    /// Check that every snapshot and image is whole
    Verify {
        /// Also read every byte, and check it against its hash
        #[arg(long)]
        deep: bool,
    },
}

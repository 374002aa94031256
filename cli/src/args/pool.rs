//! The arguments of `mvm pool`.

use std::time::Duration;

use clap::{ArgGroup, Subcommand};
use mvm_api::Name;
use mvm_wire::units::parse_duration;

use super::{GuestRequest, Instance, Prefetch};

#[derive(Subcommand)]
pub enum Pool {
    /// Keep VMs of a snapshot restored and paused; with a request, each answers that first
    Create {
        pool: Name,
        /// The pool stays on this snapshot, whatever becomes of its name
        #[arg(long, value_name = "NAME")]
        snapshot: Name,
        /// How many VMs to keep ready, up to 1000
        #[arg(long, value_name = "N")]
        size: u32,
        /// Return once the pool is full
        #[arg(long)]
        wait: bool,
        /// Stop a VM if one page takes this long [default: MVM_FAULT_TIMEOUT, config.toml, no limit]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        fault_timeout: Option<Duration>,
        #[command(flatten)]
        prefetch: Prefetch,
        #[command(flatten)]
        warm: GuestRequest,
    },
    /// Take a VM and run it; if the pool is empty, restore one
    Take {
        pool: Name,
        #[command(flatten)]
        instance: Box<Instance>,
    },
    /// List the pools
    List,
    /// Resize a pool, or move it to another snapshot without emptying it
    #[command(group(ArgGroup::new("change").required(true).multiple(true)))]
    Update {
        pool: Name,
        /// How many VMs to keep ready
        #[arg(long, value_name = "N", group = "change")]
        size: Option<u32>,
        /// The snapshot to move to
        #[arg(long, value_name = "NAME", group = "change")]
        snapshot: Option<Name>,
        /// Return once the pool is full of the new VMs
        #[arg(long, group = "change")]
        wait: bool,
    },
    /// Remove pools; the VMs that were taken go on
    Rm {
        #[arg(required = true, value_name = "POOL")]
        pools: Vec<Name>,
    },
}

//! The arguments of `mvm store`.

use std::time::Duration;

use clap::Subcommand;

use super::parse_duration_or_zero;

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
    /// Free what no name, VM, pool or snapshot in the making needs
    Gc {
        /// How long unused data stays readable before it is deleted [default: 24h]
        #[arg(long, value_name = "TIME", value_parser = parse_duration_or_zero)]
        grace: Option<Duration>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
        /// Go on although expired data has been read
        #[arg(long)]
        clear_alarms: bool,
    },
    /// Have new snapshots and images share no data with those that exist
    RotateSalt,
    /// Accept another store, or a new one, where this host's was deleted or replaced on purpose
    Forget,
    /// Show this host's cache tiers, with their hit rates and latencies
    Caches,
}

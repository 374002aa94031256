//! The one service of a host: its REST API, the supervisor of its VMs and page handler, and the
//! proxy in front of those VMs that answer HTTP.
//!
//! It holds nothing that a VM needs in order to run. All that it knows is in files under the
//! [`Home`], so it can be killed or upgraded, and its successor adopts the VMs.

mod api;
mod cgroup;
mod config;
mod error;
mod home;
mod host;
mod http;
mod images;
mod launch;
mod lease_check;
mod ledger;
mod memory;
mod metrics;
mod pager;
mod pool;
mod proxy;
mod record_key;
mod server;
mod snapshots;
mod stopwatch;
mod store_users;
mod text_file;
mod tools;
pub mod types;
mod vm;
mod wishes;

pub use cgroup::check_cgroups;
pub use config::Config;
pub use error::Error;
pub use home::Home;
pub use lease_check::require_lease_access;
pub use server::{Options, Remote, serve};
pub use tools::{find_mke2fs, find_passt};
pub use vm::Lines;

//! The daemon of a host, which is the process of `mvm serve`: its REST API, its metrics and its
//! configuration, and the wiring that connects those to `mvm-runtime` and `mvm-pools`.
//!
//! It reaches VMs and pools only through their handles, and knows nothing of their states. All that it
//! keeps is in files under the [`Home`], so it can be killed or upgraded while the VMs run on.

#![forbid(unsafe_code)]

mod config;
mod error;
mod home;
mod images;
mod lifecycle;
mod metrics;
mod routes;
mod shutdown;
mod snapshots;
mod stores;
mod wiring;

pub use config::Config;
pub use error::Error;
pub use home::Home;
pub use lifecycle::{Options, Remote, serve};

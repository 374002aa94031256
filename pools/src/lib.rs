//! Pools of standby VMs, and services: the HTTP proxies that start VMs as requests come.
//!
//! Each pool has one owner task, which is the only code that changes the pool. A service is a pool of
//! the same name with a proxy in front of it.
//!
//! This crate reaches VMs only through `mvm-runtime`'s handles. It knows nothing of VMM sockets, VM
//! folders, the API's routes or metrics.

#![forbid(unsafe_code)]

mod error;
mod pool;
mod service;
mod spec;

pub use self::error::{Error, Result};
pub use self::pool::Pools;
pub use self::service::{ServiceObserver, Services};

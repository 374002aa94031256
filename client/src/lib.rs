//! A typed client for the REST API of mvm's daemon, over its Unix socket, TCP or TLS.
//!
//! [`Client`] has one async method for each route, and [`BlockingClient`] runs those methods from
//! ordinary threads. `examples/restore.rs` is a whole program.
//!
//! This crate knows only the API's types and the format of a stream's frames. It does not start a
//! daemon, open a store or draw progress bars, and it sets no timeouts: wrap a call in
//! `tokio::time::timeout` to limit it.

#![forbid(unsafe_code)]

mod blocking;
mod client;
mod connection;
mod endpoint;
mod error;
mod lifecycle_routes;
mod monitor;
mod reply;
mod routes;
mod store;
mod stream;
#[cfg(test)]
mod tests;

/// The types of the requests and replies.
pub use mvm_api as api;
pub use mvm_wire::mailbox::MAX_METADATA;
pub use mvm_wire::stream::{
    CommandOutput, Frame, Reader as FrameReader, Writer as FrameWriter, printable,
};

pub use self::blocking::BlockingClient;
pub use self::client::{Client, Progress};
pub use self::endpoint::Endpoint;
pub use self::error::{Error, Result};
pub use self::monitor::JsonLines;
pub use self::reply::Reply;
pub use self::store::StoreOptions;
pub use self::stream::{Stream, StreamReader, Tunnel};

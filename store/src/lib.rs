//! Content-addressed pages in a directory or an S3 bucket.
//!
//! A snapshot here is a name, an opaque payload and a few page maps. An image is the same, under
//! a separate set of names. This crate knows nothing of VMs. It hands out no byte before checking
//! its hash, and `docs/format.md` describes what it writes.

#![forbid(unsafe_code)]

mod backend;
mod cache;
mod catalog;
mod chunk;
mod config;
mod draft;
mod error;
mod id;
mod key;
mod locations;
mod manifest;
mod map;
mod meter;
mod name;
mod namespace;
mod pack;
mod packer;
mod pull;
mod store;
mod verify;
mod working_set;

#[cfg(test)]
mod tests;

pub use catalog::{Listing, Snapshot, Stats};
pub use config::{AwsEnv, StoreConfig, StoreUrl};
pub use draft::{Draft, IfTaken, Published};
pub use error::{Error, Result};
pub use id::{ChunkId, ContentHash, SnapshotId};
pub use manifest::{Labels, Manifest};
pub use map::{
    LEAF_BYTES, LEAF_PAGES, LeafNo, LeafReader, MapReader, MapRoot, PAGE_SIZE, PageNo, PageRun,
};
pub use meter::{Progress, Traffic};
pub use name::Name;
pub use namespace::Namespace;
pub use store::{Store, Stores};
pub use verify::{Depth, Problem, Report};
pub use working_set::{Piece, Touch, Trace, WorkingSet};

//! Content-addressed storage of pages, in a directory or an S3 bucket.
//!
//! A snapshot here is a named manifest with an opaque payload and a few page maps. An image is the
//! same, under a separate set of names. A page map is a hash tree over pages. Pages are stored in
//! compressed and optionally encrypted chunks, and chunks are stored in packs.
//!
//! Open a [`Store`] through [`Stores`]. Write a snapshot with a [`Draft`], and read its pages with
//! a [`MapReader`].
//!
//! This crate knows nothing of VMs. It hands out no byte before checking its hash.
//! `docs/internals/format.md` describes what it writes.

#![forbid(unsafe_code)]

mod backend;
mod buffers;
mod cache;
mod catalog;
mod checksums;
mod chunk;
mod claim;
mod config;
mod copy;
mod crypto;
mod draft;
mod error;
mod export;
mod format_file;
mod frame;
mod gc;
mod id;
mod key;
mod labels;
mod lease;
mod locations;
mod manifest;
mod map;
mod meter;
mod namespace;
mod pack;
mod packer;
mod page_hashes;
mod pull;
mod read;
mod rename;
mod repair;
mod retention;
mod staged;
mod stats;
mod store;
mod stores;
mod verify;
mod working_set;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod tests;

pub use buffers::BufferPool;
pub use cache::CacheServers;
pub use catalog::{Listing, Snapshot};
pub use claim::ClaimId;
pub use config::{AwsEnv, StoreConfig, StoreUrl};
pub use crypto::{KeySource, Secret, generate_key};
pub use draft::{Draft, IfTaken, NONCE_MAP, Published};
pub use error::{Error, Result};
pub use gc::Collection;
pub use id::{ChunkId, ContentHash};
pub use labels::Labels;
pub use lease::Hold;
pub use manifest::{Header, Manifest};
pub use map::{
    HostCopy, LEAF_BYTES, LEAF_PAGES, LeafNo, LeafReader, MapReader, MapRoot, PAGE_SIZE, PageNo,
    PageRun, Scope, split_by_leaf,
};
pub use meter::{Meter, Progress, Traffic, WaitGuard};
pub use mvm_api::{Name, SnapshotId};
pub use namespace::Namespace;
pub use retention::{Pruned, Retention};
pub use staged::StagedFile;
pub use store::Store;
pub use stores::{Stores, Tuning};
pub use verify::Depth;
pub use working_set::{SetKey, Touch, Trace, WorkingSet, WorkingSetChunk};

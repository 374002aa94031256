//! The storage beneath a store: a flat set of durable objects, in a directory, an S3 bucket or a
//! tar file.

mod archive;
mod aws;
mod aws_files;
mod connection;
mod credentials;
mod dir;
mod identity_guard;
mod known;
mod proxy;
mod s3;
mod settings;
mod shared_client;
mod throttling;

use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;

pub(crate) use self::archive::Archive;
pub(crate) use self::aws::sdk_config;
pub(crate) use self::connection::{is_about_credentials, root_cause, status};
pub(crate) use self::dir::Dir;
pub(crate) use self::identity_guard::IdentityGuard;
pub(crate) use self::known::KnownStore;
pub(crate) use self::s3::S3;
pub(crate) use self::shared_client::SharedClient;
pub(crate) use self::throttling::{Throttling, limit_throttling_wait};
use crate::Result;

/// Object storage. A write is atomic, and durable once it returns. A write that fails may still
/// have happened.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// A string that is equal for two back ends only if they hold the same objects.
    fn identity(&self) -> String;

    /// Reads the part of `range` that the object has. The range bounds what is allocated.
    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes>;

    /// Writes an object, and replaces any that has the key.
    async fn write(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// Writes an object unless the key exists, and returns whether it did. After `false`, these
    /// bytes have certainly never been stored under the key.
    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool>;

    /// Lists the objects in `folder` whose file names start with `prefix`, in any order.
    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>>;

    /// Moves an object over any other at `to`, and sets its modification time to now. The move need
    /// not be atomic: at any time the object is in one place or in both.
    async fn rename(&self, from: &str, to: &str) -> Result<()>;

    /// Deletes an object. It succeeds if the key is already absent.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Tests that the server gives this trait's guarantees. It is called before a new store is
    /// created.
    async fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a delete through this handle has only hidden its object behind a delete marker, as
    /// in a versioned bucket. Such a delete frees no space.
    fn keeps_deleted_objects(&self) -> bool {
        false
    }
}

/// One object in a listing.
pub(crate) struct Entry {
    /// The object's name within the listed folder.
    pub file: String,
    pub size: u64,
    /// When the object was written, by the store's clock.
    pub modified: SystemTime,
}

//! Flat, durable objects: all that a store needs from what lies beneath it.

mod archive;
mod aws;
mod clients;
mod connection;
mod credentials;
mod dir;
mod files;
mod guard;
mod known;
mod proxy;
mod s3;
mod settings;
mod throttling;

use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;

pub(crate) use self::archive::Archive;
pub(crate) use self::aws::sdk_config;
pub(crate) use self::clients::Clients;
pub(crate) use self::connection::{is_about_credentials, root_cause, status};
pub(crate) use self::dir::Dir;
pub(crate) use self::guard::Guard;
pub(crate) use self::known::KnownStore;
pub(crate) use self::s3::S3;
pub(crate) use self::throttling::{Throttling, limit_throttling_wait};
use crate::Result;

/// A write is atomic, and durable once it returns. One that fails may still have happened.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// Equal for two back ends only if they hold the same objects.
    fn identity(&self) -> String;

    /// Reads the part of `range` that the object has. The range bounds what is allocated.
    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes>;

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// Writes unless the key exists, and says whether it did. If it says no, it never has.
    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool>;

    /// Lists the objects in `folder` whose file names start with `prefix`, in any order.
    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>>;

    /// Moves an object, over any other, and gives it the present as its time. It need not be
    /// atomic: the object is in one place or in both.
    async fn rename(&self, from: &str, to: &str) -> Result<()>;

    /// Succeeds if the key is already absent.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Tries out what this trait promises, before a store is made on a server that may not keep it.
    async fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a delete through this handle has only hidden its object behind a delete marker, as
    /// in a versioned bucket. Such a delete frees no space.
    fn keeps_deleted_objects(&self) -> bool {
        false
    }
}

pub(crate) struct Entry {
    pub file: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
}

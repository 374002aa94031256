//! The two sets of names in a store.

use std::fmt;

/// A set of names. Snapshots and images have one each, and share all that lies below a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Namespace {
    Snapshots,
    Images,
}

impl Namespace {
    pub(crate) const ALL: [Self; 2] = [Self::Snapshots, Self::Images];
    pub(crate) fn article(self) -> &'static str {
        match self {
            Self::Snapshots => "a",
            Self::Images => "an",
        }
    }
}

/// Writes "snapshot" or "image", as messages and the command line do.
impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Snapshots => "snapshot",
            Self::Images => "image",
        })
    }
}

//! The sets of names in a store.

use std::fmt;

/// A set of names. They all share what lies below a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Namespace {
    Snapshots,
    Images,
    Volumes,
    /// One name for each VM that is asleep or has ended, which keeps its pages from being collected.
    Vms,
}

impl Namespace {
    pub(crate) const ALL: [Self; 4] = [Self::Snapshots, Self::Images, Self::Volumes, Self::Vms];

    pub(crate) fn article(self) -> &'static str {
        if self == Self::Images { "an" } else { "a" }
    }

    /// Whether its names stand for content that never changes. Only such a name can be found by
    /// its id, and only such names are known to 0.1.0.
    pub(crate) fn is_immutable(self) -> bool {
        matches!(self, Self::Snapshots | Self::Images)
    }
}

/// Writes the word that messages and the command line use.
impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Snapshots => "snapshot",
            Self::Images => "image",
            Self::Volumes => "volume",
            Self::Vms => "VM",
        })
    }
}

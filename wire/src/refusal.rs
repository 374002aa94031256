//! How one process tells another that a request has failed, and what kind of failure it was.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// Where the cause of a failure lies. The receiver decides by this, and never by the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureKind {
    /// What the user gave cannot be used, such as a kernel that does not fit in the VM's memory.
    Input,
    /// The data is from a version of mvm that the sender cannot read.
    Incompatible,
    /// The store cannot be reached, or refuses.
    Store,
    /// An object in the store is missing or damaged.
    StoreDamaged,
    /// A system call or a device of the host has failed.
    Host,
    /// The sender gave no kind, or one that this version does not know.
    #[serde(other)]
    Unspecified,
}

/// A failure that the other process has reported.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: FailureKind,
    pub message: String,
}

impl Refusal {
    pub fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }
}

/// Reads either the struct, or the bare message that agents and the programs of 0.1.0 send.
/// `#[serde(untagged)]` would first buffer whatever a guest has sent, at many times its size.
impl<'de> Deserialize<'de> for Refusal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RefusalVisitor)
    }
}

struct RefusalVisitor;

impl<'de> Visitor<'de> for RefusalVisitor {
    type Value = Refusal;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a message, with or without a kind")
    }

    fn visit_str<E>(self, message: &str) -> Result<Refusal, E> {
        Ok(Refusal::new(FailureKind::Unspecified, message))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Refusal, A::Error> {
        #[derive(Deserialize)]
        struct Fields {
            kind: FailureKind,
            message: String,
        }
        let Fields { kind, message } = Fields::deserialize(MapAccessDeserializer::new(map))?;
        Ok(Refusal { kind, message })
    }
}

//! What happens on a host, as `GET /v1/events` streams it.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Labels, Name};

/// Something that has happened to a VM or a volume.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostEvent {
    pub time: String,
    #[serde(rename = "type")]
    pub subject: EventSubject,
    pub action: EventAction,
    /// It is null for an event of the type `daemon`.
    pub name: Option<Name>,
    pub labels: Labels,
    /// The details, such as `image`, `exit_code` and `health`.
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventSubject {
    Vm,
    Volume,
    Daemon,
    /// A type from a later version of mvm.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventAction {
    Create,
    Start,
    Restart,
    Kill,
    Pause,
    Unpause,
    Sleep,
    Wake,
    Snapshot,
    Rollback,
    HealthStatus,
    /// The VM's outbound rules have refused a destination.
    Refuse,
    Die,
    Destroy,
    /// The history no longer has some events that the reader has asked for.
    Missed,
    /// An action from a later version of mvm.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl fmt::Display for EventSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for EventAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

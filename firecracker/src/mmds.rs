//! The metadata service's document, which `/mmds` changes, and its settings from `/mmds/config`. The
//! VMM answers the guest from a copy of the document.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use mvm_vmm::MetadataService;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The body of `PUT /mmds/config`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MmdsConfig {
    #[serde(default)]
    version: Version,
    pub network_interfaces: Vec<String>,
    ipv4_address: Option<Ipv4Addr>,
    #[serde(default)]
    imds_compat: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum Version {
    #[default]
    V1,
    V2,
}

/// The document. A snapshot does not hold it, since it often has secrets.
#[derive(Clone)]
pub struct Document {
    value: Option<Value>,
    limit: usize,
}

/// The error for a document over its limit, which has a status of its own.
#[derive(Debug, thiserror::Error)]
#[error("the metadata would be larger than the limit of {0} bytes; see --mmds-size-limit")]
pub struct TooLarge(usize);

impl MmdsConfig {
    /// Checks the address, and that the VM has each of the interfaces.
    pub fn check(&self, has_interface: impl Fn(&str) -> bool) -> Result<()> {
        // RFC 3927 reserves the first and the last 256 addresses.
        let is_usable = |address: Ipv4Addr| matches!(address.octets(), [169, 254, 1..=254, _]);
        ensure!(
            self.ipv4_address.is_none_or(is_usable),
            "ipv4_address must lie between 169.254.1.0 and 169.254.254.255"
        );
        ensure!(!self.network_interfaces.is_empty(), "network_interfaces is empty");
        for id in &self.network_interfaces {
            ensure!(has_interface(id), "there is no network interface {id:?}");
        }
        Ok(())
    }

    /// The service that the interface `id` has.
    pub fn service_on(&self, id: &str) -> Option<MetadataService> {
        self.network_interfaces.iter().any(|own| own == id).then_some(MetadataService {
            address: self.ipv4_address.unwrap_or(MetadataService::DEFAULT_ADDRESS),
            needs_token: self.version == Version::V2,
            is_always_text: self.imds_compat,
        })
    }
}

impl Document {
    pub fn new(limit: usize) -> Self {
        Self { value: None, limit }
    }

    pub fn value(&self) -> Value {
        self.value.clone().unwrap_or(Value::Object(Map::new()))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.value().to_string().into_bytes()
    }

    pub fn replaced(&self, value: Value) -> Result<Self> {
        ensure!(value.to_string().len() <= self.limit, TooLarge(self.limit));
        Ok(Self { value: Some(value), limit: self.limit })
    }

    /// The document after a JSON merge patch.
    pub fn patched(&self, patch: Value) -> Result<Self> {
        self.replaced(merge(
            self.value.clone().context("there is no metadata; PUT it first")?,
            patch,
        ))
    }
}

/// The algorithm of RFC 7396: objects are merged, a null removes a field, and all else replaces.
fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = target { fields } else { Map::new() };
    for (name, change) in changes {
        let old = fields.remove(&name).unwrap_or_default();
        if !change.is_null() {
            fields.insert(name, merge(old, change));
        }
    }
    fields.into()
}

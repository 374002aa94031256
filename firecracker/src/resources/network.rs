//! The bodies of `/network-interfaces/ID`.

use anyhow::{Context, Result, ensure};
use mvm_vmm::{Limit, Uplink};
use serde::{Deserialize, Serialize};

use super::RateLimiter;

/// The body of `PUT /network-interfaces/ID`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub iface_id: String,
    pub host_dev_name: String,
    guest_mac: Option<String>,
    rx_rate_limiter: Option<RateLimiter>,
    tx_rate_limiter: Option<RateLimiter>,
}

/// The body of `PATCH /network-interfaces/ID`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceUpdate {
    pub iface_id: String,
    rx_rate_limiter: Option<RateLimiter>,
    tx_rate_limiter: Option<RateLimiter>,
}

impl Interface {
    /// Opens the tap. Also returns the guest's MAC address, which is random unless one was given.
    pub fn open(&self) -> Result<([u8; 6], Uplink)> {
        let mut mac = [0x06; 6];
        match &self.guest_mac {
            Some(text) => {
                mac = parse_mac(text).context("write guest_mac like 06:00:ac:10:00:02")?
            }
            None => getrandom::fill(&mut mac[1..])?,
        }
        let name = &self.host_dev_name;
        let (tap, _) = mvm_vmm::open_tap(name, None)
            .with_context(|| format!("cannot use the tap {name:?}"))?;
        Ok((mac, tap))
    }

    /// The limit towards the guest, and the limit from it.
    pub fn limits(&self) -> [Limit; 2] {
        [self.rx_rate_limiter, self.tx_rate_limiter].map(RateLimiter::limit)
    }

    /// Fails if `other` has this interface's tap or its MAC address.
    pub(super) fn check_apart_from(&self, other: &Self) -> Result<()> {
        let ([own, theirs], id) =
            ([self, other].map(|it| it.guest_mac.as_deref().and_then(parse_mac)), &other.iface_id);
        ensure!(
            self.host_dev_name != other.host_dev_name,
            "the interface {id:?} has that tap already"
        );
        ensure!(own.is_none() || own != theirs, "the interface {id:?} has that guest_mac already");
        Ok(())
    }

    pub fn update(&mut self, update: InterfaceUpdate) {
        self.rx_rate_limiter = RateLimiter::merge(self.rx_rate_limiter, update.rx_rate_limiter);
        self.tx_rate_limiter = RateLimiter::merge(self.tx_rate_limiter, update.tx_rate_limiter);
    }
}

fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let is_in_pairs = text.split(':').all(|part| part.len() == 2);
    hex::decode(text.replace(':', "")).ok().filter(|_| is_in_pairs)?.try_into().ok()
}

//! Tap devices in a network namespace of their own, which leads nowhere and ends with the benchmark.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};

use crate::child::output_of;
use crate::wait::WaitLimit;

/// A tap with a network of its own, and the addresses of its two ends.
pub struct Tap {
    pub name: String,
    pub host: Ipv4Addr,
    pub guest: Ipv4Addr,
}

impl Tap {
    /// Moves the calling thread into a new network namespace, and makes `count` taps there. The
    /// processes that the thread starts afterwards are in that namespace too.
    pub fn in_new_namespace(count: usize, wait_limit: &WaitLimit) -> Result<Vec<Self>> {
        unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace needs root")?;
        (0..=u8::MAX).take(count).map(|number| Self::create(number, wait_limit)).collect()
    }

    fn create(number: u8, wait_limit: &WaitLimit) -> Result<Self> {
        let name = format!("bench{number}");
        let [host, guest] = [1, 2].map(|last| Ipv4Addr::new(192, 168, number, last));
        for line in [
            format!("tuntap add {name} mode tap"),
            format!("address add {host}/24 dev {name}"),
            format!("link set {name} up"),
        ] {
            output_of(Command::new("ip").args(line.split(' ')), wait_limit)?;
        }
        Ok(Self { name, host, guest })
    }
}

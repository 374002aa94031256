//! What makes a VM itself and not its parent: randomness, `boot_id`, time, name and network.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use mvm_wire::Channel;
use nix::time::{ClockId, clock_settime};

use super::{network, root, sys};
use crate::Context;
use crate::protocol::{Identity, Step};

/// The clock is off by at most half a round trip. The first ones wait for pages, and are slow.
const GOOD_ROUND_TRIP: Duration = Duration::from_millis(20);
const MAX_ROUND_TRIPS: usize = 25;
const MAX_SETTINGS: usize = 5;

/// `was_networked` says whether the identity that this replaces had a network. `boot_id` is the file
/// from [`root::cover_boot_id`].
pub(super) fn assume(
    identity: &Identity,
    was_networked: bool,
    boot_id: &File,
    host: &Channel,
) -> io::Result<()> {
    // VMGenID does this too, but at a time of the kernel's choosing.
    let reseeded = File::open("/dev/urandom").and_then(|file| sys::reseed(file, &identity.entropy));
    reseeded.context("reseed the kernel's generator")?;
    // Each read of this file gives a new random UUID, in the format of `boot_id`.
    let uuid = fs::read("/proc/sys/kernel/random/uuid");
    uuid.and_then(|uuid| boot_id.write_all_at(&uuid, 0)).context("set the boot_id")?;
    set_clock(host).context("set the clock")?;
    let name = &identity.host_name;
    nix::unistd::sethostname(name).context("set the host name")?;
    if was_networked || identity.network.is_some() {
        network::configure(identity.network.as_ref())?;
    }

    // Lines that the guest has added stay.
    const MARK: &str = "# set by mvm";
    let hosts = fs::read_to_string(root::own_file("hosts")).unwrap_or_default();
    let hosts: String =
        hosts.lines().filter(|line| !line.ends_with(MARK)).flat_map(|line| [line, "\n"]).collect();
    let resolvers = identity.network.iter().flat_map(|network| &network.resolvers);
    for (file, text) in [
        ("hostname", format!("{name}\n")),
        ("hosts", format!("{hosts}127.0.1.1\t{name} {MARK}\n")),
        ("resolv.conf", resolvers.map(|address| format!("nameserver {address}\n")).collect()),
    ] {
        fs::write(root::own_file(file), text).context(format_args!("write /etc/{file}"))?;
    }
    Ok(())
}

fn set_clock(host: &Channel) -> io::Result<()> {
    let mut samples: Vec<(Duration, Instant, Duration)> = Vec::new();
    while samples.len() < MAX_ROUND_TRIPS
        && samples.iter().all(|&(trip, ..)| trip > GOOD_ROUND_TRIP)
    {
        let asked = Instant::now();
        let time: Duration = host.reply(&Step::WhatTime).and_then(|()| host.receive())?;
        let trip = asked.elapsed();
        samples.push((trip, asked + trip / 2, time));
    }
    let (_, then, time) = samples.into_iter().min().ok_or(io::ErrorKind::TimedOut)?;
    // A wait for a page on the way into the call would leave the clock behind by that much.
    for _ in 0..MAX_SETTINGS {
        let began = Instant::now();
        clock_settime(ClockId::CLOCK_REALTIME, (time + (began - then)).into())?;
        if began.elapsed() < GOOD_ROUND_TRIP / 2 {
            break;
        }
    }
    Ok(())
}

//! Applies the settings that distinguish a VM from its parent: the random seed, `boot_id`, the wall
//! clock, the host name and the network.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use mvm_wire::Channel;
use nix::time::{ClockId, clock_settime};

use super::{network, sys, vm_files};
use crate::Context;
use crate::protocol::{Identity, Step};

/// A round trip to the host that is fast enough to set the clock by. The clock's error is at most
/// half of the round trip. A clone's first round trips are slow, because they wait for pages.
const GOOD_ROUND_TRIP: Duration = Duration::from_millis(20);
/// How often to ask for the time before using the fastest answer so far.
const MAX_ROUND_TRIPS: usize = 25;
/// How often to set the clock if the call itself is slow.
const MAX_SET_ATTEMPTS: usize = 5;

/// Reseeds the kernel's generator, and sets the clock.
pub(super) fn refresh(identity: &Identity, host: &Channel) -> io::Result<()> {
    // VMGenID also makes the kernel reseed, but not necessarily before the processes are thawed.
    let reseeded = File::open("/dev/urandom").and_then(|file| sys::reseed(file, &identity.entropy));
    reseeded.context("reseed the kernel's generator")?;
    set_clock(host).context("set the clock")
}

/// Sets the host name, configures `eth0`, and writes the files in `/etc` that describe both.
/// `was_networked` says whether `eth0` may have a configuration from before.
pub(super) fn apply_names_and_network(identity: &Identity, was_networked: bool) -> io::Result<()> {
    let name = &identity.host_name;
    nix::unistd::sethostname(name).context("set the host name")?;
    if was_networked || identity.network.is_some() {
        network::configure(identity.network.as_ref())?;
    }

    // The mark identifies the agent's own line in `hosts`, so that the guest's lines can be kept.
    const MARK: &str = "# set by mvm";
    let hosts = fs::read_to_string(vm_files::setting("hosts")).unwrap_or_default();
    let hosts: String =
        hosts.lines().filter(|line| !line.ends_with(MARK)).flat_map(|line| [line, "\n"]).collect();
    let resolvers = identity.network.iter().flat_map(|network| &network.resolvers);
    for (file, text) in [
        ("hostname", format!("{name}\n")),
        ("hosts", format!("{hosts}{}\t{name} {MARK}\n", network::host_name_address())),
        ("resolv.conf", resolvers.map(|address| format!("nameserver {address}\n")).collect()),
    ] {
        // The guest may have made the file immutable, which must not keep its clones from starting.
        if let Err(error) = fs::write(vm_files::setting(file), text) {
            super::report(format_args!("cannot write /etc/{file}: {error}"));
        }
    }
    Ok(())
}

/// Gives the guest a new `boot_id`. The kernel's generator must have been reseeded.
pub(super) fn renew_boot_id() -> io::Result<()> {
    // Each read of this file gives a new random UUID, in the format of `boot_id`.
    let uuid = fs::read("/proc/sys/kernel/random/uuid")?;
    let file = File::options().write(true).open(vm_files::setting("boot_id"));
    file.and_then(|file| file.write_all_at(&uuid, 0)).context("set the boot_id")
}

/// Sets the wall clock to the host's time, assuming that the host read its clock halfway through
/// the round trip.
fn set_clock(host: &Channel) -> io::Result<()> {
    let mut samples: Vec<(Duration, Instant, Duration)> = Vec::new();
    while samples.len() < MAX_ROUND_TRIPS
        && samples.iter().all(|&(round_trip, ..)| round_trip > GOOD_ROUND_TRIP)
    {
        let asked = Instant::now();
        let time: Duration = host.reply(&Step::WhatTime).and_then(|()| host.receive())?;
        let round_trip = asked.elapsed();
        samples.push((round_trip, asked + round_trip / 2, time));
    }
    let (_, sampled_at, time) = samples.into_iter().min().ok_or(io::ErrorKind::TimedOut)?;
    // A page fault on the way into the call leaves the clock behind, so repeat a slow call.
    for _ in 0..MAX_SET_ATTEMPTS {
        let began = Instant::now();
        clock_settime(ClockId::CLOCK_REALTIME, (time + (began - sampled_at)).into())?;
        if began.elapsed() < GOOD_ROUND_TRIP / 2 {
            break;
        }
    }
    Ok(())
}

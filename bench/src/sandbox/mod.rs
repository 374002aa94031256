//! `mvm bench guest`: runs the same workloads in several places: booted and restored VMs of Linux and
//! of a unikernel, containers under gVisor and runc, and plain processes.

mod args;
mod places;
mod rootfs;
mod workloads;

use anyhow::{Result, ensure};

pub use self::args::GuestBench;
use self::rootfs::RootFs;
use crate::report::{Host, Report, Samples, Setup};
use crate::wait::Timeouts;
use crate::{Context, scratch};

pub fn run(args: &GuestBench, context: &Context) -> Result<Report> {
    args.check()?;
    let (timeouts, scratch) = (Timeouts::new(args.timeout, context), scratch::create()?);
    let mut samples = Samples::default();
    let root = RootFs::make(scratch.path(), args, &timeouts.wait_limit, &mut samples)?;
    let testbed = places::Testbed { args, context, root: &root, folder: scratch.path(), timeouts };
    let mut host = Host::describe(context.is_emulated, env!("CARGO_PKG_VERSION").to_owned(), None);
    host.tools.extend(root.versions.clone());
    let places = places::open(&testbed, &mut host, &mut samples)?;
    // An interruption makes the probes above fail, which must not be reported as a missing tool.
    testbed.timeouts.wait_limit.start().check()?;
    workloads::run(&testbed, &places, &mut samples)?;
    ensure!(!samples.is_empty(), "none of what was asked for can be run on this host");

    let kernel = testbed.kernel().ok().and_then(|path| path.file_name());
    let setup = Setup {
        guest: match kernel.filter(|_| places.iter().any(|place| place.system().is_vm())) {
            Some(name) => format!("{} in {} MiB", name.display(), args.memory >> 20),
            None => "no VM".to_owned(),
        },
        request: args.sizes(),
        runs: args.runs,
        page_cache_is_warm: true,
        recorded_working_set: places.iter().any(|place| place.system().is_clone()),
        store_is_in_memory: scratch::is_in_memory(scratch.path(), context),
        ..Setup::default()
    };
    Ok(Report::new("guest", setup, host, samples))
}

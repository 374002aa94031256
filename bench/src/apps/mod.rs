//! `mvm bench apps`: restores real applications until their first reply, under mvm and under
//! Firecracker.

mod args;
mod guest;
mod installed;
mod rounds;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context as _, Result, bail};

pub use self::args::AppsBench;
use self::guest::AppGuest;
use self::installed::Installed;
use crate::args::{Bench, SnapshotBench};
use crate::firecracker::Firecracker;
use crate::linux::LinuxKernel;
use crate::report::{Host, Report, Samples, Setup};
use crate::session::Session;
use crate::wait::{Timeouts, WaitLimit};
use crate::{Context, print_status, scratch};

/// Each guest's memory. It holds Redis's data, or Node twice while the kernel unpacks it.
const MEMORY_MIB: u64 = 512;

pub fn run(args: &AppsBench, context: &Context) -> Result<Report> {
    let (scratch, mut samples) = (scratch::create()?, Samples::default());
    let wait_limit = Timeouts::new(args.timeout, context).wait_limit;
    // Check the user's arguments before the slow preparation.
    let find_kernel = || LinuxKernel::find(args.kernel.as_deref(), context, scratch.path());
    let kernel = (!args.build_only).then(find_kernel).transpose()?;
    let version = |build| Firecracker::find(build, scratch.path(), wait_limit.clone())?.version();
    let version = args.firecracker.as_deref().map(version).transpose()?;
    let mut host =
        Host::describe(context.is_emulated, env!("CARGO_PKG_VERSION").to_owned(), version);

    let folder = args.cache.as_deref().unwrap_or(scratch.path());
    let guests = find_or_build_guests(args, folder, &wait_limit, &mut samples)?;
    host.tools.extend(guests.iter().map(|guest| (guest.app.name(), guest.version.clone())));
    let Some(kernel) = kernel else {
        let files = Vec::from_iter(guests.iter().map(|guest| guest.initrd.display().to_string()));
        let setup = Setup { guest: format!("built {}", files.join(", ")), ..Setup::default() };
        return Ok(Report::new("apps", setup, host, samples));
    };
    for guest in &guests {
        let name = guest.app.name();
        print_status(format_args!("Measuring {name}"));
        let session = Session::new(&as_restore(args, &kernel, guest)?, context.clone())?;
        rounds::run(guest.app, &session, &mut samples)
            .with_context(|| format!("cannot measure {name}"))?;
    }
    let setup = Setup {
        guest: format!("{} in {MEMORY_MIB} MiB", kernel.name()),
        request: "a line on the console".to_owned(),
        runs: args.runs,
        concurrency: Some(1),
        recorded_working_set: true,
        page_cache_is_warm: true,
        store_is_in_memory: scratch::is_in_memory(scratch.path(), context),
        ..Setup::default()
    };
    Ok(Report::new("apps", setup, host, samples))
}

/// Returns the guests in `folder`, and builds those that it lacks. An application that this machine
/// lacks too is recorded in `samples` as skipped.
fn find_or_build_guests(
    args: &AppsBench,
    folder: &Path,
    wait_limit: &WaitLimit,
    samples: &mut Samples,
) -> Result<Vec<AppGuest>> {
    let mut guests = Vec::new();
    for app in args.apps() {
        if let Some(guest) = AppGuest::find(app, folder) {
            guests.push(guest);
            continue;
        }
        print_status(format_args!("Building the guest for {}", app.name()));
        let installed = Installed::find(app, wait_limit);
        // An interruption makes the search fail, which must not be reported as a missing program.
        wait_limit.start().check()?;
        if let Some(installed) = samples.or_skip(&format!("*/{}", app.name()), installed) {
            guests.push(AppGuest::build(app, installed, folder)?);
        }
    }
    Ok(guests)
}

/// Returns the `mvm bench restore` that boots `guest` and sends it the request.
fn as_restore(args: &AppsBench, kernel: &LinuxKernel, guest: &AppGuest) -> Result<SnapshotBench> {
    let texts = [
        "restore".to_owned(),
        format!("--cmdline={}", kernel.cmdline),
        format!("--memory={MEMORY_MIB}"),
        "--ready-line=^READY".to_owned(),
        "--send=r".to_owned(),
        format!("--expect={}", guest.answer()),
        format!("--runs={}", args.runs),
        format!("--timeout={}ms", args.timeout.as_millis()),
    ];
    let paths = [
        ("--kernel=", Some(&kernel.elf)),
        ("--initrd=", Some(&guest.initrd)),
        ("--firecracker=", args.firecracker.as_ref()),
        ("--program=", args.program.as_ref()),
    ];
    let join = |flag, path: &Path| [OsStr::new(flag), path.as_os_str()].join(OsStr::new(""));
    let paths = paths.into_iter().filter_map(|(flag, path)| Some(join(flag, path?)));
    match Bench::parse(texts.into_iter().map(OsString::from).chain(paths).collect())? {
        Bench::Snapshots(restore) => Ok(*restore),
        other => bail!("{other:?} is no benchmark of snapshots"),
    }
}

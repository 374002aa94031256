//! `mvm bench devices`: moves data through the block, network and vsock devices of one Linux guest,
//! under mvm and under Firecracker.
//!
//! mvm runs as `mvm firecracker`, so both get the same configuration file. That command starts the
//! same confined `mvm-vmm`, with the same devices, as the daemon does.

mod args;
mod guest;
mod network;
mod transfer;
mod vm;

use std::{panic, thread};

use anyhow::{Result, anyhow};

pub use self::args::DeviceBench;
use self::guest::GuestFiles;
use self::network::Tap;
use self::transfer::{Device, TRANSFERS, Transfer};
use self::vm::Vm;
use crate::counters::{Counters, SystemCalls};
use crate::firecracker::Firecracker;
use crate::report::{Host, Measure, Report, Sample, Samples, Setup, System};
use crate::wait::WaitLimit;
use crate::{Context, print_status, scratch};

pub fn run(args: &DeviceBench, context: &Context) -> Result<Report> {
    // It enters a network namespace, so it gets a thread of its own.
    let result = thread::scope(|scope| scope.spawn(|| run_on_this_thread(args, context)).join());
    result.unwrap_or_else(|cause| panic::resume_unwind(cause))
}

fn run_on_this_thread(args: &DeviceBench, context: &Context) -> Result<Report> {
    let (scratch, mut samples) = (scratch::create()?, Samples::default());
    let wait_limit = WaitLimit::new(args.timeout, context.stop.clone());
    let find = |build| Firecracker::find(build, scratch.path(), wait_limit.clone());
    let firecracker = args.firecracker.as_deref().map(find).transpose()?;
    let version = firecracker.as_ref().map(Firecracker::version).transpose()?;
    let guest = GuestFiles::write(args, context, scratch.path())?;

    let mut programs = vec![(System::Mvm, context.program.as_path())];
    programs.extend(firecracker.as_ref().map(|it| (System::Firecracker, it.executable())));
    let taps = Tap::in_new_namespace(programs.len(), &wait_limit);
    let mut taps = samples.or_skip("*/net-*", taps).into_iter().flatten();
    let mut vms = Vec::new();
    for (system, program) in programs {
        print_status(format_args!("Booting Linux under {system}"));
        let folder = scratch.path().join(system.to_string());
        vms.push(Vm::boot(system, program, &guest, taps.next(), &folder, &wait_limit)?);
    }

    let has_network = vms.iter().all(Vm::has_network);
    let transfers = TRANSFERS.iter().filter(|it| has_network || it.device != Device::Net);
    for transfer in transfers {
        print_status(format_args!("Measuring {}", transfer.name));
        // The first round is discarded. It faults memory in, and opens TCP's windows.
        vms.iter_mut().try_for_each(|vm| time(vm, transfer, args.size, &mut Samples::default()))?;
        for _ in 0..args.runs {
            vms.iter_mut().try_for_each(|vm| time(vm, transfer, args.size, &mut samples))?;
        }
        vms.iter_mut().try_for_each(|vm| trace(vm, transfer, args.size, &mut samples))?;
    }

    let setup = Setup {
        guest: guest.description(),
        request: format!("transfers of {} MiB, and an eighth in 4 KiB blocks", args.size >> 20),
        runs: args.runs,
        page_cache_is_warm: true,
        store_is_in_memory: scratch::is_in_memory(scratch.path(), context),
        ..Setup::default()
    };
    let host = Host::describe(context.is_emulated, env!("CARGO_PKG_VERSION").to_owned(), version);
    Ok(Report::new("devices", setup, host, samples))
}

/// Makes one transfer, and records its throughput and its KVM exits.
fn time(vm: &mut Vm, transfer: &Transfer, size: u64, samples: &mut Samples) -> Result<()> {
    let (case, len) = (vm.case(transfer.name), transfer.len(size));
    let prepared = transfer.prepare(vm, len)?;
    let count = |vm: &Vm| vm.vmm_pid().and_then(Counters::of);
    let before = count(vm);
    let (finished, elapsed) = prepared.run(vm)?;
    let exits = count(vm).and_then(|after| {
        let exits = after.since(before?).kvm_exits;
        exits.ok_or(anyhow!("counting exits needs root, and debugfs mounted"))
    });
    finished.check(vm)?;

    let mut sample = Sample::new(len as f64 / elapsed.as_secs_f64());
    sample.count("moved_bytes", len);
    samples.add(&case, Measure::Throughput, sample);
    if let Some(exits) = samples.or_skip("*/*/exits", exits) {
        samples.add(&case, Measure::Exits, Sample::new(exits as f64 / transfer.requests(len)));
    }
    Ok(())
}

/// Makes one transfer, and records the VMM's system calls. Tracing them slows the VMM, so this
/// transfer is not timed.
fn trace(vm: &mut Vm, transfer: &Transfer, size: u64, samples: &mut Samples) -> Result<()> {
    let calls = vm.vmm_pid().and_then(SystemCalls::start);
    let Some(calls) = samples.or_skip("*/*/syscalls", calls) else { return Ok(()) };
    let (case, len) = (vm.case(transfer.name), transfer.len(size));
    let prepared = transfer.prepare(vm, len)?;
    let before = calls.count()?;
    let (finished, _) = prepared.run(vm)?;
    let made = calls.count()?.saturating_sub(before);
    finished.check(vm)?;
    samples.add(&case, Measure::Syscalls, Sample::new(made as f64 / transfer.requests(len)));
    Ok(())
}

//! A seeded model test of the daemon's control plane.
//!
//! Each seed starts a real `mvm serve` whose VMM is a fake (`fake_vmm.rs`). Several callers make
//! random calls at once, while VMMs fail and the daemon is killed. The replies must fit some serial
//! order of the calls (`vm_model.rs`, `pool_model.rs`). After everything has been removed, no process,
//! folder, pool file, port or lease may be left.
//!
//! A seed fixes the calls, their delays and the rate of failures, but not how the kernel schedules the
//! processes. So a failure prints its whole history, and a seed may need several runs to fail again.
//! `MVM_MODEL_SEEDS` picks the seeds, as in `7`, `7,7,7` or `100..200`.

mod calls;
mod history;
mod journal;
mod pool_model;
mod run;
mod schedule;
mod search;
mod test_bed;
mod tests;
mod vm_model;

use std::num::NonZero;
use std::ops::Range;
use std::{env, thread};

use mvm_api::ErrorCode;

use self::history::{Call, History, Reply};
use self::journal::Event;
use self::run::run_seed;
use self::test_bed::Template;
use crate::support::{lab_or, needs_kvm};

fn parse_seeds(text: &str) -> Vec<u64> {
    let number = |text: &str| text.trim().parse::<u64>().expect("write seeds like 7,9,100..200");
    let range = |part: &str| match part.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(part)..number(part) + 1,
    };
    text.split(',').flat_map(range).collect()
}

/// Runs the seeds that `MVM_MODEL_SEEDS` gives, or else `default`.
fn run_seeds(default: Range<u64>) {
    let template = Template::new();
    if let Ok(text) = env::var("MVM_MODEL_SEEDS") {
        for seed in parse_seeds(&text) {
            run_seed(&template, seed);
        }
        return;
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let run_share = |core| -> Vec<History> {
        default.clone().skip(core).step_by(cores).map(|seed| run_seed(&template, seed)).collect()
    };
    let histories: Vec<History> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|core| scope.spawn(move || run_share(core))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });

    // Schedules that no longer reach the hard cases would pass, and show nothing.
    let calls = || histories.iter().flat_map(|history| &history.calls);
    let count = |filter: fn(&Call) -> bool| calls().filter(|call| filter(call)).count();
    let events = |event| histories.iter().map(|it| it.entries(event).count()).sum::<usize>();
    for (what, count) in [
        ("lost replies", count(Call::is_lost)),
        ("name conflicts", count(|call| call.code() == Some(ErrorCode::NameTaken))),
        ("pooled takes", count(|it| matches!(it.reply, Reply::Started { from_pool: true, .. }))),
        ("refusals by a VMM", events(Event::Refused)),
        ("deaths of a VMM", events(Event::Died)),
    ] {
        println!("{count} {what}");
        // The lab runs too few seeds to be sure of each case.
        assert!(count > 0 || lab_or(true, false), "the seeds had no {what}");
    }
}

#[test]
fn concurrent_calls_failures_and_restarts_fit_a_serial_order_and_leave_nothing() {
    needs_kvm!();
    run_seeds(0..lab_or(2, 15));
}

mod long {
    use super::*;

    #[test]
    fn a_thousand_seeds_fit_a_serial_order_and_leave_nothing() {
        needs_kvm!();
        run_seeds(0..1000);
    }
}

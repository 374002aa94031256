//! Two calls that once raced each other, with real VMs. `model/` covers many more with a fake VMM.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use mvm_api::{CreatePool, ErrorCode, Instance, Prefetch, RestoreSnapshot, UpdatePool};

use crate::support::*;

const QUICK_TRIES: u32 = 24;
const MIN_STEP_MICROS: i64 = 100;
const MAX_STEP_MICROS: i64 = 1_000_000;

/// Runs two calls at once. The removal is late by `lag_micros`, or early if that is negative.
fn at_once<A: Send, B>(
    lag_micros: i64,
    change: impl FnOnce() -> A + Send,
    removal: impl FnOnce() -> B,
) -> (A, B) {
    let barrier = Barrier::new(2);
    let start_after = |micros: i64| {
        barrier.wait();
        thread::sleep(Duration::from_micros(micros.max(0).unsigned_abs()));
    };
    thread::scope(|scope| {
        let changing = scope.spawn(|| {
            start_after(-lag_micros);
            change()
        });
        start_after(lag_micros);
        let removed = removal();
        (changing.join().unwrap(), removed)
    })
}

/// Calls `attempt` with a lag for the removal, at least `tries` times and until both orders have
/// occurred. `attempt` says whether the change came first.
///
/// The lag moves towards the other order after each try, in steps that double until the order flips.
/// So the tries gather where the two calls meet, however fast or busy the machine is.
fn race(tries: u32, mut attempt: impl FnMut(i64) -> bool) {
    let (mut lag, mut step, mut previous) = (0, MIN_STEP_MICROS, None);
    let (mut change_first, mut removal_first) = (0, 0);
    while change_first + removal_first < tries || change_first == 0 || removal_first == 0 {
        assert!(
            change_first + removal_first < tries + 60,
            "only one order occurred: {change_first} changes and {removal_first} removals came first"
        );
        let is_change_first = attempt(lag);
        let is_repeat = previous.replace(is_change_first) == Some(is_change_first);
        step = if is_repeat { MAX_STEP_MICROS.min(2 * step) } else { MIN_STEP_MICROS };
        if is_change_first {
            (change_first, lag) = (change_first + 1, lag - step);
        } else {
            (removal_first, lag) = (removal_first + 1, lag + step);
        }
    }
    println!("{change_first} changes and {removal_first} removals came first");
}

/// A host with the snapshot `s`. It keeps no spare VMMs, so every VMM that is left has leaked.
fn host_with_snapshot() -> Host {
    let host = Host::new();
    host.configure("spare_vmms = 0");
    host.snapshot("s", TINY);
    host
}

fn wait_until_no_vmm_is_left(host: &Host) {
    for folder in ["home/run/vms", "home/run/unnamed"].map(|folder| host.path(folder)) {
        wait_until("no VMM is left", || {
            processes_logging_under(&folder).is_empty() && files(&folder).is_empty()
        });
    }
}

fn race_stop_with_replace(tries: u32) {
    let host = host_with_snapshot();
    let (replacer, stopper) = (host.client(), host.client());
    let (snapshot, vm) = (api_name("s"), api_name("vm"));
    let instance = Instance { name: Some(vm.clone()), ..Instance::default() };
    let restore = RestoreSnapshot { instance, ..RestoreSnapshot::default() };
    let replace = RestoreSnapshot { replace: Some(vm.clone()), ..RestoreSnapshot::default() };
    race(tries, |lag| {
        let old = replacer.call(|mvm| mvm.restore_snapshot(&snapshot, &restore)).unwrap();
        let (replaced, stopped) = at_once(
            lag,
            || replacer.call(|mvm| mvm.restore_snapshot(&snapshot, &replace)),
            || stopper.call(|mvm| mvm.stop_vm(&vm)),
        );
        stopped.unwrap();
        let found = stopper.call(|mvm| mvm.get_vm(&vm)).map_err(|error| error.code());
        assert!(matches!(found, Err(Some(ErrorCode::NotFound))), "it outlived its stop: {found:?}");
        for vm in old.iter().chain(replaced.iter().flatten()) {
            assert!(!is_alive(vm.pid.into()), "the VMM {} outlived the stop", vm.pid);
        }
        if let Err(error) = &replaced {
            let code = error.code();
            assert!(matches!(code, Some(ErrorCode::VmEnded | ErrorCode::NotFound)), "{error:?}");
        }
        replaced.is_ok()
    });
    wait_until_no_vmm_is_left(&host);
}

fn race_pool_removal_with_update(tries: u32) {
    let host = host_with_snapshot();
    let (updater, remover, pool) = (host.client(), host.client(), api_name("p"));
    let create = CreatePool {
        name: pool.clone(),
        snapshot: api_name("s"),
        size: 1,
        warm: None,
        timeout_ms: None,
        fault_timeout_ms: None,
        prefetch: Prefetch::default(),
        wait: false,
    };
    let update = UpdatePool { snapshot: Some(api_name("s")), size: Some(2), wait: false };
    race(tries, |lag| {
        updater.call(|mvm| mvm.create_pool(&create)).unwrap();
        let (updated, removed) = at_once(
            lag,
            || updater.call(|mvm| mvm.update_pool(&pool, &update)),
            || remover.call(|mvm| mvm.remove_pool(&pool)),
        );
        removed.unwrap();
        assert!(remover.call(|mvm| mvm.list_pools()).unwrap().is_empty());
        assert!(!host.path("home/run/pools/p").exists(), "the pool's file was written again");
        if let Err(error) = &updated {
            assert_eq!(error.code(), Some(ErrorCode::NotFound), "{error:?}");
        }
        updated.is_ok()
    });
    wait_until_no_vmm_is_left(&host);
    host.ok("shutdown --keep-vms");
    assert_eq!(host.names("pool list"), [""; 0]);
}

#[test]
fn a_stop_beside_a_replace_always_ends_the_vm() {
    needs_kvm!();
    race_stop_with_replace(lab_or(2, QUICK_TRIES));
}

#[test]
fn a_pool_that_is_removed_beside_an_update_stays_removed() {
    needs_kvm!();
    race_pool_removal_with_update(lab_or(2, QUICK_TRIES));
}

mod long {
    use super::*;

    #[test]
    fn a_thousand_stops_beside_a_replace_all_end_the_vm() {
        needs_kvm!();
        race_stop_with_replace(1000);
    }

    #[test]
    fn a_thousand_pools_that_are_removed_beside_an_update_stay_removed() {
        needs_kvm!();
        race_pool_removal_with_update(1000);
    }
}

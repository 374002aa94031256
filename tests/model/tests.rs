//! Tests of the checker itself, on short written-out histories.

use mvm_api::{ErrorBody, ErrorCode, VmState};

use super::history::{Call, History, Op, Reply, VmView};
use super::journal::Span;
use super::pool_model::PoolModel;
use super::search::linearize;
use super::vm_model::VmModel;

/// Each call is given with the times at which it began and ended.
fn is_linearizable<const N: usize>(calls: [(u128, u128, Op, Reply); N]) -> bool {
    let calls =
        calls.map(|(began, ended, op, reply)| Call { op, reply, span: Span { began, ended } });
    let history = History { calls: calls.into(), ..History::default() };
    let vm = VmModel { name: "a", history: &history, has_agent: false };
    linearize(&vm, &history.calls).is_ok() && linearize(&PoolModel("p"), &history.calls).is_ok()
}

fn started(pid: u32) -> Reply {
    Reply::Started { pid, from_pool: false }
}

fn running(pid: u32) -> Reply {
    Reply::Vm(VmView { name: "a".to_owned(), pid, state: VmState::Running, ttl_days: 0 })
}

fn failed(code: ErrorCode) -> Reply {
    Reply::Failed(ErrorBody { code, message: String::new() })
}

fn not_found() -> Reply {
    failed(ErrorCode::NotFound)
}

#[test]
fn a_vm_may_not_outlive_a_stop_that_ran_beside_a_replace() {
    let check = |replace, inspect| {
        is_linearizable([
            (0, 1, Op::Restore("a"), started(1)),
            (2, 5, Op::Replace("a"), replace),
            (3, 4, Op::Stop("a"), Reply::Done),
            (6, 7, Op::Inspect("a"), inspect),
        ])
    };
    assert!(check(started(2), not_found()));
    assert!(check(failed(ErrorCode::VmEnded), not_found()));
    assert!(!check(started(2), running(2)));
    assert!(!check(failed(ErrorCode::HostFailed), not_found()));
}

#[test]
fn only_one_of_two_stops_may_succeed() {
    let check = |second| {
        is_linearizable([
            (0, 1, Op::Boot("a"), started(1)),
            (2, 4, Op::Stop("a"), Reply::Done),
            (3, 5, Op::Stop("a"), second),
        ])
    };
    assert!(check(not_found()) && !check(Reply::Done));
}

#[test]
fn a_lost_start_may_or_may_not_have_happened_but_does_not_happen_later() {
    let check = |first, second| {
        is_linearizable([
            (0, 1, Op::Restore("a"), Reply::Lost),
            (2, 3, Op::Inspect("a"), first),
            (4, 5, Op::Inspect("a"), second),
        ])
    };
    assert!(check(running(1), running(1)) && check(not_found(), not_found()));
    assert!(!check(not_found(), running(1)) && !check(running(1), running(2)));
}

#[test]
fn a_pool_keeps_both_of_two_updates_and_does_not_come_back() {
    let pool = |size| Reply::Pool { snapshot: "new".to_owned(), size };
    let check = |updated, removed| {
        is_linearizable([
            (0, 1, Op::CreatePool { pool: "p", snapshot: "old", size: 0 }, Reply::Done),
            (2, 4, Op::UpdatePool { pool: "p", snapshot: Some("new"), size: None }, Reply::Done),
            (3, 5, Op::UpdatePool { pool: "p", snapshot: None, size: Some(1) }, Reply::Done),
            (6, 7, Op::InspectPool("p"), updated),
            (8, 9, Op::RemovePool("p"), Reply::Done),
            (10, 11, Op::InspectPool("p"), removed),
        ])
    };
    assert!(check(pool(1), not_found()));
    assert!(!check(pool(0), not_found()) && !check(pool(1), pool(1)));
}

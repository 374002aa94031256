//! `kill`, `start`, `rm` and restart policies, with the witness.

use std::fs;

use super::cut_power;
use crate::support::*;

fn run_with(host: &Host, flags: &str) {
    let kernel = format!("--kernel '{}' --memory 32 --cmdline witness.heap=1", witness());
    host.ok(&format!("run -d {kernel} --ready-line ^READY$ {flags}"));
}

#[test]
fn a_vm_that_has_ended_starts_again_with_its_name_and_its_log() {
    needs_kvm!();
    let host = Host::new();
    run_with(&host, "--name vm");
    let created = host.inspect("vm")["created"].clone();
    assert_eq!([host.ask("vm", "p"), host.ask("vm", "p")], ["OK 1", "OK 2"]);
    assert_has(&host.fails("kill vm --signal nope"), "is no signal");
    assert_has(&host.fails("kill vm --signal HUP"), "has no agent");
    assert_has(&host.fails("rm vm"), "has not ended; end it with `mvm kill vm`");
    assert_has(&host.fails("restart vm --kernel absent"), "cannot use the kernel");
    host.ok("start vm");
    assert_eq!(host.ask("vm", "p"), "OK 3");

    assert_eq!(host.json("kill vm")[0]["exit_code"], 137);
    assert_has(&host.fails("kill vm"), "has ended");
    assert_has(&host.fails("wake vm"), "run `mvm start vm`");
    assert_has(&host.fails("start vm --kernel absent"), "cannot use the kernel");
    for command in ["start vm", "restart vm"] {
        host.ok(command);
        assert_eq!(host.ask("vm", "p"), "OK 1");
    }
    assert_eq!(host.ok("logs vm").matches("READY").count(), 3);
    assert_eq!(host.inspect("vm")["created"], created);

    host.ok("update vm --net-ops 100");
    host.ok("snapshot create vm s");
    host.restore("s", "clone");
    assert_has(&host.fails("restart clone"), "it was restored, so give its --kernel");
    assert_eq!(host.ask("clone", "p"), "OK 2");
    host.ok(&format!("restart clone --kernel '{}'", witness()));
    assert_eq!(host.inspect("clone")["limits"], host.inspect("vm")["limits"]);
    host.ok("kill vm");
    assert_eq!(host.ok("rm vm") + &host.ok("rm --force clone"), "vm\nclone\n");
    assert!(host.names("ps").is_empty());
}

#[test]
fn a_restart_policy_starts_a_vm_again_unless_its_user_has_ended_it() {
    needs_kvm!();
    let host = Host::new();
    run_with(&host, "--name always --restart always");
    run_with(&host, "--name twice --restart on-failure:2");
    let wait_for_restart = |vm: &str, count: u64| {
        wait_until("it has been restarted", || {
            let log = host.ok(&format!("logs {vm}"));
            host.inspect(vm)["restarts"] == count
                && log.matches("READY").count() as u64 == count + 1
        });
    };
    for count in 1..=2 {
        signal(host.inspect("twice").number("pid"), SIGKILL);
        wait_for_restart("twice", count);
    }
    signal(host.inspect("twice").number("pid"), SIGKILL);
    host.ok("console always --send q");
    wait_for_restart("always", 1);

    // A shutdown does not end it, and the next daemon wakes it unasked, once its store is there.
    assert_eq!(host.ask("always", "p"), "OK 1");
    host.ok("shutdown");
    let (store, away) = (host.path("home/store"), host.path("away"));
    fs::rename(&store, &away).unwrap();
    assert_has(&host.fails("wake always"), "store");
    fs::rename(&away, &store).unwrap();
    host.wait_for_state("always", "running");
    assert_eq!(host.ask("always", "p"), "OK 2");
    cut_power(&host);
    wait_for_restart("always", 2);

    host.ok("kill always");
    run_with(&host, "--name control --restart always");
    cut_power(&host);
    // This takes longer than either of the others would have needed to start.
    for count in 1..=4 {
        wait_for_restart("control", count);
        host.ok("console control --send q");
    }
    assert_eq!(
        ["always", "twice"].map(|vm| host.inspect(vm)["state"].clone()),
        ["exited", "failed"]
    );
}

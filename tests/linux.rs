//! The distribution's own Linux as the guest, with the keeper as its one process.

use std::fs;

use crate::support::*;

fn run(kernel: &str, flags: &str) -> String {
    let (initrd, timeout) = (&linux().initrd, TIMEOUT.as_secs());
    format!(
        "run -d --name vm --kernel '{kernel}' --initrd '{initrd}' --cmdline quiet \
             --ready-line ^READY$ --ready-timeout {timeout} {flags}"
    )
}

fn healthy(count: u32, cpus: u32) -> String {
    format!("check {count} bad=0 high=0 backwards=0 complaints=0 cpus={cpus}")
}

#[test]
fn linux_boots_by_its_pvh_entry_and_is_restored() {
    with_linux(|| {
        let host = Host::for_images();
        host.ok(&run(&linux().bzimage, "--boot-protocol pvh --cpus 2 --memory 256"));
        // Linux gives itself this id in its PVH entry code. By the other protocol, mvm's is 255.
        assert_eq!(host.ask("vm", "loader"), "loader 176");
        assert_eq!(host.ask("vm", "check"), healthy(1, 2));
        host.ok("snapshot create vm s --stop");
        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "check"), healthy(2, 2));
    });
}

#[test]
fn a_kvm_that_cannot_boot_linux_says_so() {
    needs_kvm!();
    let host = Host::new();
    let warning = host.exits(0, &format!("run -d --kernel '{}'", linux().bzimage));
    assert_eq!(warning.contains("use `mvm lab`"), !mvm_lab::kvm_boots_linux(), "{warning}");

    // Such a KVM gives up at an `int3` in kernel mode. Any other finds no handler for it.
    let mut elf = fs::read(witness()).unwrap();
    let entry = usize::from_le_bytes(elf[24..32].try_into().unwrap());
    elf[entry - 0x20_0000] = 0xcc;
    fs::write(host.path("int3"), elf).unwrap();
    let cause = if mvm_lab::kvm_boots_linux() { "triple fault" } else { "cannot boot stock Linux" };
    assert_has(&host.fails("run --kernel int3"), cause);
}

mod long {
    use super::*;

    #[test]
    fn two_vcpus_keep_their_timers_registers_and_memory_through_many_restores() {
        with_linux(|| {
            let host = Host::new();
            host.ok(&run(&linux().elf, "--cpus 2 --memory 256"));
            assert_eq!(host.ask("vm", "check"), healthy(1, 2));
            assert_eq!(host.ask("vm", "rest"), "resting");
            let first = host.json("snapshot create vm first").number("stored_bytes");
            let second = host.json("snapshot create vm second").number("stored_bytes");
            println!("the first snapshot stored {first} bytes, and the second {second}");
            assert_eq!(host.ask("vm", "check"), healthy(2, 2));
            host.ok("snapshot create vm s --stop");

            for count in 3..8 {
                host.restore("s", "vm");
                assert_eq!(host.ask("vm", "check"), healthy(count, 2));
                host.ok("snapshot create vm s --stop --force");
            }
            host.restore("s", "vm");
            assert_eq!(host.ask("vm", "hold"), "holding");
            host.ok("snapshot create vm spinning --stop");
            host.restore("spinning", "vm");
            assert_eq!(host.ask("vm", "release"), "released ok");
            assert_eq!(host.ask("vm", "check"), healthy(8, 2));

            for (request, state, reason) in [
                ("poweroff", "exited", "the guest powered off"),
                ("reboot", "exited", "the guest reset"),
                ("exit", "failed", "the guest's kernel panicked"),
            ] {
                host.restore("s", request);
                host.ok(&format!("console {request} --send {request}"));
                assert_eq!(host.wait_for_state(request, state)["exit_reason"], reason);
            }
        });
    }

    #[test]
    fn a_4_gib_guest_keeps_its_data_above_the_hole() {
        with_linux(|| {
            let host = Host::new();
            host.ok(&run(&linux().elf, "--cpus 2 --memory 4G"));
            let before = host.ask("vm", "check");
            assert!(before.contains(" bad=0 ") && !before.contains(" high=0 "), "{before}");
            for count in [2, 3] {
                host.ok("snapshot create vm s --stop --force");
                host.restore("s", "vm");
                assert_eq!(
                    host.ask("vm", "check"),
                    before.replace("check 1", &format!("check {count}"))
                );
            }
        });
    }

    #[test]
    fn a_bzimage_boots_from_the_cache_and_without_one() {
        with_linux(|| {
            let host = Host::new();
            host.ok(&run(&linux().bzimage, "--memory 256"));
            assert_eq!(host.ask("vm", "check"), healthy(1, 1));
            assert_eq!(host.ask("vm", "loader"), "loader 255");
            assert_eq!(files(&host.path("home/cache/kernels")).len(), 1);
            host.ok("stop vm");

            host.remove("home/cache");
            fs::write(host.path("home/cache"), "not a folder").unwrap();
            host.ok(&run(&linux().bzimage, "--memory 256"));
            assert_eq!(host.ask("vm", "check"), healthy(1, 1));
        });
    }
}

//! The unit under a real systemd. That takes the cgroups over, so it runs in the lab.

use super::installs::packages;
use super::machine::Machine;
use crate::support::*;

/// Leaves systemd nothing to start but what the test installs.
const NO_UNITS: &str = r#"
    for folder in /etc/systemd/system /usr/lib/systemd/system /usr/lib/systemd/system-generators; do
        mount -t tmpfs none "$folder"
    done
    for name in sysinit basic multi-user; do
        printf '[Unit]\nDefaultDependencies=no\nAllowIsolate=yes\n' > "/etc/systemd/system/$name.target"
    done
"#;

/// A machine that runs systemd, with the package installed and its unit not yet enabled.
pub fn machine_with_systemd() -> Machine {
    let mut machine = Machine::new();
    machine.run(NO_UNITS, &[]);
    machine.boot_into("env container=other /lib/systemd/systemd --unit=multi-user.target >&2");
    wait_until("systemd is up", || machine.succeeds("systemctl is-active multi-user.target"));
    machine.install_deb();
    machine
}

#[test]
fn vms_outlive_a_restart_a_crash_an_upgrade_and_a_stop_of_the_unit() {
    packages();
    in_lab(|| {
        let machine = machine_with_systemd();
        machine.run("systemctl enable --now mvm", &[]);
        let main_pid = || machine.run("systemctl show -P MainPID mvm", &[]).parse::<u64>().unwrap();

        machine.snapshot("s", TINY);
        machine.ok("snapshot restore s --name vm --no-prefetch");
        let pids = || {
            let vm = machine.inspect("vm");
            ["pid", "handler_pid"].map(|field| vm.number(field))
        };
        let before = pids();
        let steps: [&dyn Fn(); _] = [
            &|| drop(machine.run("systemctl restart mvm", &[])),
            &|| drop(machine.run("systemctl kill --kill-whom=main --signal=KILL mvm", &[])),
            &|| machine.install_deb(),
            // The command in between starts a daemon outside the unit.
            &|| drop(machine.run("systemctl stop mvm; mvm ps; systemctl start mvm", &[])),
        ];
        for (count, step) in (2..).zip(steps) {
            let old = main_pid();
            step();
            wait_until("a new daemon runs", || {
                ![0, old].contains(&main_pid()) && machine.succeeds("systemctl is-active mvm")
            });
            assert_eq!((machine.daemon_pid(), pids()), (main_pid(), before));
            assert_eq!(machine.ask("vm", if count < 5 { "p" } else { "v" }), format!("OK {count}"));
        }
        // It still has its limits.
        assert_eq!(
            machine.run(&format!("cat /sys/fs/cgroup/mvm/{}/pids.max", before[0]), &[]),
            "512"
        );

        machine
            .run("echo mistake > /var/lib/mvm/config.toml; timeout 120 systemctl restart mvm", &[]);
        assert_has(&machine.fails("health"), "has a mistake");
        machine.run("rm /var/lib/mvm/config.toml", &[]);

        machine.run("dpkg --no-triggers --remove mvm", &[]);
        assert!(!machine.succeeds("systemctl is-active mvm"));
    });
}

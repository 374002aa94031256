//! Snapshots that earlier versions wrote. `fixtures/snapshots/README.md` describes them.

use std::path::Path;

use mvm_vmm::CpuModel;

use crate::support::*;

#[test]
fn each_golden_snapshot_restores_with_its_device_state() {
    needs_kvm!();
    let mut golden = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/snapshots"));
    golden.retain(|file| file.extension().is_some_and(|it| it == "mvm"));
    assert!(!golden.is_empty());
    for file in golden {
        let host = Host::new();
        host.ok(&format!("snapshot import '{}' s", file.display()));
        forge(&host, |state| state.cpu = CpuModel::of_host().unwrap());
        host.restore("other", "vm");
        // The guest is halted, and only the saved UART and APICs can wake it.
        assert_eq!(host.ask("vm", "v"), "OK 3");
        host.ok("snapshot create vm again --stop");
        host.restore("again", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 4");
    }
}

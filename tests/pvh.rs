//! The PVH boot protocol, seen by a guest that has no other entry. `linux` has Linux's.

use std::fs;

use crate::support::*;

#[test]
fn a_kernel_with_only_a_pvh_entry_is_handed_its_start_info() {
    needs_kvm!();
    let host = Host::new();
    pvh_guest(&host.path("guest"));
    fs::write(host.path("module"), "the module").unwrap();
    let output = host.ok("run --kernel guest --memory 4G --initrd module --cmdline 'a b'");
    let lines: Vec<_> = output.lines().map(str::trim_end).collect();
    let expected = [
        "336ec578 00000001 00000011 00000000",
        "a b",
        "RSD PTR",
        "00000000 00000000 00000000 0009fc00 00000001",
        "00000000 0009fc00 00000000 00060400 00000002",
        "00000000 00100000 00000000 bff00000 00000001",
        "00000001 00000000 00000000 40000000 00000001",
        "the module",
    ];
    assert_eq!(lines, expected);

    let output = host.ok("run --kernel guest --memory 16 --boot-protocol pvh");
    let last = output.lines().last().unwrap().trim_end();
    assert_eq!(last, "00000000 00100000 00000000 00f00000 00000001");
}

#[test]
fn a_pvh_kernel_may_name_an_interpreter_and_a_segment_counts_by_what_it_loads() {
    needs_kvm!();
    let host = Host::new();
    pvh_guest(&host.path("guest"));
    // It gets one more program header, in a table at its end.
    let with_segment = |kind: u64| {
        let mut elf = fs::read(host.path("guest")).unwrap();
        let (end, table) = (elf.len() as u64, elf[64..][..56 * usize::from(elf[56])].to_vec());
        elf[32..40].copy_from_slice(&end.to_le_bytes());
        elf[56] += 1;
        elf.extend(table);
        elf.extend([kind, 0, 0, 0, 16, 0, 1].map(u64::to_le_bytes).as_flattened());
        fs::write(host.path("changed"), elf).unwrap();
        "run --kernel changed --memory 16"
    };
    assert_has(&host.ok(with_segment(3)), "RSD PTR");
    assert_has(&host.fails(with_segment(1)), "it loads below 1 MiB");
}

#[test]
fn a_kernel_that_lacks_the_chosen_entry_is_refused() {
    needs_kvm!();
    let host = Host::new();
    pvh_guest(&host.path("guest"));
    let mut stray = fs::read(host.path("guest")).unwrap();
    let note = stray.windows(4).position(|name| name == b"Xen\0").unwrap();
    stray[note + 4..note + 8].fill(0xff);
    fs::write(host.path("stray"), stray).unwrap();
    for (kernel, protocol, cause) in [
        (witness(), "pvh", "it has no PVH entry point"),
        ("guest", "linux", "it has only a PVH entry point"),
        ("stray", "auto", "its PVH entry point is not a physical address inside it"),
    ] {
        let error = host.fails(&format!("run -d --kernel '{kernel}' --boot-protocol {protocol}"));
        assert_has(&error, kernel);
        assert_has(&error, cause);
    }
    assert_has(&host.exits(2, "run --kernel guest --boot-protocol bios"), "auto, linux and pvh");
}

//! Clones share one base, and none can change what another reads.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sys::mman::{self, MapFlags, ProtFlags};

use crate::support::*;

/// The VMM's descriptors of its base, under `/proc`.
fn base_descriptors(pid: u64) -> Vec<PathBuf> {
    let paths =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let is_base = |target: PathBuf| target.to_string_lossy().starts_with("/memfd:mvm-base");
    paths.filter(|path| path.read_link().is_ok_and(is_base)).collect()
}

fn base_of(host: &Host, vm: &str) -> File {
    File::open(&base_descriptors(host.inspect(vm).number("pid"))[0]).unwrap()
}

#[test]
fn twenty_clones_that_read_the_whole_heap_use_less_than_two_heaps() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", STANDARD);
    let clones = host.names("snapshot restore s --count 20");
    for clone in &clones {
        assert_eq!(host.ask(clone, "v"), "OK 2");
    }
    let vms = host.json("ps");
    let vms = vms.as_array().unwrap();
    let total =
        pss(vms[0].number("handler_pid")) + vms.iter().map(|vm| pss(vm.number("pid"))).sum::<u64>();
    println!("{} clones and the handler: {} MiB of PSS", vms.len(), total >> 20);
    assert_eq!(vms.len(), 20);
    let heap = scaled(STANDARD.heap);
    assert!((heap..2 * heap).contains(&(total >> 20)));
    assert!(vms.iter().filter(|vm| vm.number("fetched_bytes") > 1 << 20).count() == 1);
}

#[test]
fn one_clones_writes_never_show_in_another() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.restore("s", "writer");
    host.restore("s", "early");
    assert_eq!(host.ask("early", "v"), "OK 2");
    for (request, answer) in [("w", "OK 2"), ("w", "OK 3"), ("r", "OK 4")] {
        assert_eq!(host.ask("writer", request), answer);
    }
    host.restore("s", "late");
    assert_eq!(host.ask("early", "v"), "OK 3");
    assert_eq!(host.ask("late", "v"), "OK 2");
    assert_eq!(host.ask("writer", "v"), "OK 5");

    // A descriptor's link has the mode that it was opened with.
    let descriptors = base_descriptors(host.inspect("writer").number("pid"));
    assert!(!descriptors.is_empty());
    assert!(descriptors.iter().all(|path| path.symlink_metadata().unwrap().mode() & 0o200 == 0));
}

#[test]
fn a_clone_killed_mid_fetch_leaves_no_zeroes() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.restore("s", "survivor");
    for round in 0..5 {
        let victim = host.restore("s", "victim").number("pid");
        assert_eq!(host.ask("victim", "p"), "OK 2");
        proxy.hold_after(scaled(1 << 20));
        host.ok(&format!("console victim --send {}", ["v", "w"][round % 2]));
        proxy.wait_until_reached();
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(victim.try_into().unwrap()), SIGKILL)
            .unwrap();
        assert_has(
            host.wait_for_state("victim", "failed").text("exit_reason"),
            "killed by SIGKILL",
        );
        proxy.release();
        host.ok("stop victim");
    }
    assert_eq!(host.ask("survivor", "v"), "OK 2");
}

/// Reads every page through a plain mapping, as a rogue or dying VMM might.
#[allow(unsafe_code)]
fn touch_every_page(base: &File) {
    let len = usize::try_from(base.metadata().unwrap().len()).unwrap();
    // SAFETY: the mapping is new and read-only, the reads stay inside it, and its file is sealed
    // against shrinking.
    unsafe {
        let size = NonZeroUsize::new(len).unwrap();
        let start =
            mman::mmap(None, size, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, base, 0).unwrap();
        for offset in (0..len).step_by(4096) {
            start.cast::<u8>().add(offset).read_volatile();
        }
        mman::munmap(start, len).unwrap();
    }
    // A page that was only read is clean, so the kernel may have reclaimed some, even without swap.
    let filled = base.metadata().unwrap().blocks() * 512;
    assert!(filled > len as u64 / 4 * 3, "only {filled} of {len} bytes were filled");
}

#[test]
fn zeroes_that_a_stray_mapping_puts_in_the_base_reach_no_guest() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.restore("s", "early");
    assert_eq!(host.ask("early", "r"), "OK 2");
    touch_every_page(&base_of(&host, "early"));
    host.restore("s", "late");
    assert_eq!(host.ask("late", "v"), "OK 2");
    assert_eq!(host.ask("early", "v"), "OK 3");
}

#[test]
fn a_new_handler_keeps_the_bases_good_pages_and_trusts_no_others() {
    needs_kvm!();
    let host = Host::new();
    let stored = host.snapshot("s", SMALL).number("stored_bytes");
    host.restore("s", "first");
    touch_every_page(&base_of(&host, "first"));
    signal(host.inspect("first").number("handler_pid"), SIGKILL);
    assert_eq!(host.ask("first", "v"), "OK 2");

    signal(host.inspect("first").number("handler_pid"), SIGKILL);
    host.restore("s", "second");
    assert_eq!(host.ask("second", "v"), "OK 2");
    let inode = |vm| base_of(&host, vm).metadata().unwrap().ino();
    assert_eq!(inode("first"), inode("second"));
    assert!(host.inspect("second").number("fetched_bytes") < stored / 10);
}

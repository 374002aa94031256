//! What a VMM can reach, and what its page handler believes of it.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use mvm_store::{StoreConfig, StoreUrl, Stores};
use mvm_uffd_handler::{Attachment, Counters, Handler, Prefetch, Region};
use mvm_vmm::Vmm;
use mvm_wire::{Fd, Process};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::json;

use crate::support::*;

fn status(process: &Path, field: &str) -> String {
    let text = fs::read_to_string(process.join("status")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
}

fn process_of(host: &Host, vm: &str) -> std::path::PathBuf {
    Path::new("/proc").join(host.inspect(vm).number("pid").to_string())
}

#[test]
fn every_thread_of_a_vmm_is_under_a_filter_unless_that_is_turned_off() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    assert_eq!(host.inspect("vm")["protections"][0], "seccomp");
    assert_has(&host.ok("doctor"), "seccomp");
    let filters = |vm| {
        let own: u32 = status(Path::new("/proc/self"), "Seccomp_filters:").parse().unwrap();
        let threads = fs::read_dir(process_of(&host, vm).join("task")).unwrap().flatten();
        // KVM's own worker runs no code of the VMM's.
        let threads = threads.filter(|it| !status(&it.path(), "Name:").starts_with("kvm"));
        let counts =
            threads.map(|it| status(&it.path(), "Seccomp_filters:").parse::<u32>().unwrap());
        counts.map(|count| count - own).collect::<std::collections::BTreeSet<_>>()
    };
    wait_until("each has the two of the process, and its own", || filters("vm") == [3].into());

    host.configure("confine = false");
    host.restore("s", "free");
    assert_eq!((&host.inspect("free")["protections"], filters("free")), (&json!([]), [0].into()));
    assert_has(&host.ok("doctor"), "has turned it off");
    host.ok("pool create p --snapshot s --size 1 --wait");
    host.configure("");
    host.ok("pool take p --name taken");
    assert_eq!(host.inspect("taken")["protections"][0], "seccomp");
}

#[test]
fn as_root_each_vmm_has_its_own_uid_root_namespaces_and_cgroup() {
    in_lab(|| {
        let host = Host::new();
        host.boot("one", TINY);
        host.ok("fork one --name two");
        let all = "seccomp, landlock, no-capabilities, namespaces, empty-root, own-uid, cgroup";
        assert_has(&host.ok("inspect two"), all);
        assert_has(&host.ok("doctor"), &format!("{all}\n"));

        let [one, two] = ["one", "two"].map(|vm| process_of(&host, vm));
        assert!(
            status(&one, "Uid:") != status(&two, "Uid:") && !status(&one, "Uid:").starts_with('0')
        );
        for set in ["CapPrm:", "CapEff:", "CapBnd:"] {
            assert_eq!(status(&one, set), "0".repeat(16));
        }
        assert_eq!(fs::read_dir(one.join("root")).unwrap().count(), 0);
        for kind in ["mnt", "net", "ipc", "uts", "cgroup"] {
            let [a, b, own] = [&one, &two, Path::new("/proc/self")]
                .map(|process| process.join("ns").join(kind).read_link().unwrap());
            assert!(a != b && a != own, "{kind}");
        }
        let cgroup = Path::new("/sys/fs/cgroup/mvm").join(two.file_name().unwrap());
        let read = |file| fs::read_to_string(cgroup.join(file)).unwrap().trim().to_owned();
        assert_eq!(
            ["cgroup.procs", "cpu.max", "memory.max", "pids.max"].map(read),
            [two.file_name().unwrap().to_str().unwrap(), "200000 100000", "637534208", "512"]
        );
        assert_eq!(host.ask("two", "v"), "OK 1");
        host.ok("shutdown --discard");
        assert!(!cgroup.exists());
    });
}

#[test]
fn two_tenants_clones_of_one_snapshot_share_no_base() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    for key in ["a", "b"] {
        host.ok(&format!("key generate {key}"));
        host.ok(&format!("snapshot export s s.{key} --to-key {key}"));
        host.ok(&format!("--key {key} --store shared snapshot import s.{key} {key}"));
    }
    let [a, a_again, b] = ["a", "a", "b"].map(|key| {
        let pid =
            host.json(&format!("--key {key} --store shared snapshot restore {key}")).number("pid");
        open_files(pid, "mvm-base").into_keys().collect::<Vec<_>>()
    });
    assert!(a.len() == 1 && a == a_again && a != b);
}

#[tokio::main(flavor = "current_thread")]
async fn memory_map(host: &Host, snapshot: &str) -> (StoreConfig, mvm_store::MapRoot) {
    let config = StoreConfig::from(StoreUrl::Dir(host.path("home/store")));
    let store = Stores::new(host.path("cache")).open(&config).await.unwrap();
    (config, store.find(&snapshot.parse().unwrap()).await.unwrap().manifest.maps["memory"].clone())
}

#[test]
fn the_handler_takes_no_file_of_a_vmms_making_for_a_base_or_a_userfaultfd() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.boot("source", TINY);
    host.ok("snapshot create source other --stop");
    let [own, other] = ["s", "other"].map(|name| {
        host.restore(name, name);
        let vmm = Vmm::new(host.path(&format!("home/run/vms/{name}/control.sock")));
        vmm.lazy_memory().unwrap().unwrap()
    });
    let (store, map) = memory_map(&host, "s");
    let name = format!("mvm-base-{}", map.content());
    let lookalike = File::from(memfd_create(name.as_str(), MFdFlags::MFD_ALLOW_SEALING).unwrap());
    lookalike.set_len(map.bytes()).unwrap();
    let refusal = |uffd: &Fd, base: &Fd| {
        let (name, map, base) = ("memory".to_owned(), map.clone(), base.clone());
        let vm = Attachment {
            pid: std::process::id(),
            store: store.clone(),
            regions: vec![Region {
                name,
                map,
                address: 1 << 30,
                base,
                covered: Vec::new(),
                covered_faults: None,
                changed_pages: Vec::new(),
            }],
            snapshot: None,
            prefetch: Prefetch::None,
            fault_timeout: Some(Duration::from_secs(1)),
            uffd: uffd.clone(),
            process: Process::open(host.inspect("s").number("pid").try_into().unwrap()).unwrap(),
            exit: Fd::new(tempfile::tempfile().unwrap()),
        };
        let handler = Handler::new(host.path("home/run/handler.sock"));
        let attaching = handler.begin_attach(&vm, Counters::default(), true, TIMEOUT).unwrap();
        attaching.wait().unwrap_err().to_string()
    };
    let base = &own.regions[0].base;
    assert_has(&refusal(base, base), "is no userfaultfd");
    for forged in [&Fd::new(lookalike), &other.regions[0].base] {
        assert_has(&refusal(&own.uffd, forged), "no page handler made it for this map");
    }
    assert_eq!([host.ask("s", "v"), host.ask("other", "v")], ["OK 2", "OK 1"]);
}

#[test]
fn a_start_past_the_hosts_memory_is_refused_until_a_vm_has_gone() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.configure("host_memory = '48M'\noversubscription = 2");
    assert_has(&host.fails("snapshot restore s --count 4"), "no room for 128 MiB more");
    host.ok("snapshot restore s --name vm --count 2");
    host.ok("pool create p --snapshot s --size 1 --wait");
    host.ok("shutdown --keep-vms");
    let run = format!("run -d --memory 32 --kernel '{}'", witness());
    for start in ["snapshot restore s", "fork vm-1", &run] {
        assert_has(&host.fails(start), "its VMs have 96 MiB of memory, and may have 96 MiB");
    }
    assert_eq!(host.json("pool take p")["from_pool"], true);
    wait_until("the refill is refused", || host.json("pool list")[0]["error"].is_string());
    host.ok("pool rm p");
    host.ok("stop vm-2");
    host.restore("s", "again");
    assert_has(&host.fails("update again --disk-ops 5"), "no disk to limit");
}

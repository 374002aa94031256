//! Live snapshots, forks, pools and rollbacks of guests with disks, a network and an identity.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::{fs, thread};

use mvm_snapshotter::{Layout, Lineage, Prepared, Request};
use mvm_store::{ContentHash, IfTaken, Progress, SnapshotId, StoreConfig, StoreUrl, Stores};
use mvm_vmm::{Overlay, Vmm};
use mvm_wire::Fd;
use serde_json::Value;

use crate::support::*;

const DROP_CACHES: &str = "sync; echo 3 > /proc/sys/vm/drop_caches";

fn get(vm: &Value, path: &str) -> String {
    let port = u16::try_from(vm["ports"][0].number("host")).unwrap();
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    io::read_to_string(socket).unwrap().split_once("\r\n\r\n").unwrap().1.trim_end().to_owned()
}

/// Snapshots a VM without its agent, which would have to run. Gives the content of each map.
#[tokio::main(flavor = "current_thread")]
async fn save(host: &Host, vmm: &Vmm, parent: Option<SnapshotId>) -> BTreeMap<String, ContentHash> {
    #[derive(serde::Deserialize)]
    struct Descent {
        layout: Layout,
    }
    #[derive(serde::Deserialize)]
    struct Record {
        descent: Descent,
    }
    let record = fs::read(host.path("home/run/vms/vm/record.json")).unwrap();
    let layout = serde_json::from_slice::<Record>(&record).unwrap().descent.layout;
    let writable = layout.disks.iter().filter(|(shape, _)| !shape.read_only);
    let overlays = Vec::from_iter(writable.zip(2..).map(|((shape, _), id)| {
        let file = tempfile::tempfile().unwrap();
        file.set_len(shape.bytes()).unwrap();
        let file = Fd::new(file);
        Overlay { writable: file.clone(), read_only: file, key: None, id }
    }));

    let config = StoreConfig::from(StoreUrl::Dir(host.path("home/store")));
    let store = Stores::new(host.path("cache")).open(&config).await.unwrap();
    let lineage = Lineage { layout, source: store.clone(), origin: None, parent, family: None };
    let request = Request {
        name: "probe".parse().unwrap(),
        labels: Default::default(),
        if_taken: IfTaken::Replace,
        is_last: false,
    };
    let prepared =
        Prepared::new(lineage, None, &store, request, &Progress::default()).await.unwrap();
    let order = prepared.capture_request(overlays);
    let (captured, _capture) = vmm.capture(order).unwrap();
    assert_eq!(captured.is_incremental, parent.is_some());
    assert!(!captured.pages.is_empty() && !captured.disks[0].layers.is_empty());
    let maps = prepared.store(captured, &Progress::default()).await.unwrap().snapshot.manifest.maps;
    maps.into_iter().map(|(name, map)| (name, map.content())).collect()
}

#[test]
fn an_incremental_snapshot_equals_a_full_one_of_the_same_instant_under_disk_and_network_load() {
    with_linux(|| {
        let (host, server) = (Host::with_booted(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = server.local_addr().unwrap();
        thread::spawn(move || {
            for (number, mut client) in server.incoming().flatten().enumerate() {
                let _ = client.write_all(&noise(&number.to_string(), 200_000));
            }
        });
        host.clone_of(&format!("booted --name vm --allow {address}"));
        // Direct reads are written to the guest's memory by the VMM alone, as are the frames.
        let load = format!(
            "n=0; while :; do n=$((n + 1)); nc 192.0.0.1 {} > /load$((n % 3)); sync; \
             dd if=/dev/vda of=/dev/null iflag=direct bs=64k count=2 skip=$((n % 99)); echo $n > /dev/shm/n; done",
            address.port()
        );
        host.sh("vm", "echo 0 > /dev/shm/n");
        host.background("vm", &load);
        let rounds = || host.sh("vm", "cat /dev/shm/n").parse::<u32>().unwrap_or(0);
        let work = || {
            let before = rounds();
            wait_until("it has done more", || rounds() > before + 3);
        };
        work();
        host.ok("snapshot create vm first");
        work();
        let parent = host.json("snapshot create vm second").text("id").parse().unwrap();
        work();

        let vmm = Vmm::new(host.path("home/run/vms/vm/control.sock"));
        vmm.pause().unwrap();
        // Its devices go on until their queues are full. Equal ends show that they have stopped.
        let mut before = save(&host, &vmm, None);
        wait_until("nothing changes", || {
            let (incremental, after) = (save(&host, &vmm, Some(parent)), save(&host, &vmm, None));
            let is_still = std::mem::replace(&mut before, after) == before;
            assert!(!is_still || incremental == before);
            is_still
        });
        vmm.resume().unwrap();
        work();
    });
}

#[test]
fn a_guest_saves_and_forks_itself_only_as_far_as_it_is_allowed() {
    with_linux(|| {
        let host = Host::with_booted();
        let id = |name: &str| host.json(&format!("snapshot inspect {name}")).text("id").to_owned();
        let answer = |vm: &str, file: &str| {
            host.sh(vm, &format!("until test -s /tmp/{file}; do sleep 0.1; done; cat /tmp/{file}"))
        };
        host.clone_of("booted --name vm --guest-snapshot own --guest-forks 1 --ttl 1h");
        signal(host.daemon_pid(), SIGKILL);
        // A clone ends the commands of `exec`, so these must have left theirs by then.
        let wish = |file: &str| {
            host.background("vm", &format!("until test -e /tmp/go-{file}; do sleep 0.1; done; sleep 2; cat /run/mvm/{file} > /tmp/{file}"));
            host.sh("vm", &format!("touch /tmp/go-{file}"));
        };
        wish("snapshot");
        assert_eq!(answer("vm", "snapshot"), format!("saved {}", id("own")));
        host.clone_of("own --name clone");
        assert_eq!(answer("clone", "snapshot"), "restored");
        assert_has(&host.sh("clone", "cat /run/mvm/snapshot"), "error this VM was started without");
        host.ok("stop clone");

        wish("fork");
        let line = answer("vm", "fork");
        let child = line.strip_prefix("parent ").unwrap_or_else(|| panic!("{line}"));
        assert_eq!([answer(child, "fork"), host.sh(child, "hostname")], ["child", child]);
        assert!(host.inspect(child)["expires"].is_string());
        assert_eq!(host.sh("vm", "cat /run/mvm/fork"), "error this VM has no fork left");
        assert_has(&host.sh(child, "cat /run/mvm/fork"), "--guest-forks");
        assert_eq!(host.names("ps").len(), 2);
    });
}

#[test]
fn a_take_gives_identity_metadata_ports_and_network_and_a_rollback_keeps_them() {
    with_linux(|| {
        let (host, server) = (Host::with_booted(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, patience) = (server.local_addr().unwrap(), TIMEOUT.as_secs());
        thread::spawn(move || {
            server.incoming().flatten().try_for_each(|mut it| it.write_all(b"outside"))
        });
        host.clone_of("booted --name vm");
        host.sh("vm", "echo 'echo $(hostname) $(cat /run/mvm/metadata) > /www/who; ! grep -q fail /run/mvm/metadata' > /tmp/post-restore");
        host.ok("snapshot create vm s --stop");
        assert_has(
            &host.fails(&format!("snapshot record s --http 80/none --timeout {patience}")),
            "404",
        );
        assert_has(
            &host.fails(&format!("snapshot record s --timeout {patience} -- ls /none")),
            "status 1 (ls:",
        );
        let recorded =
            host.json(&format!("snapshot record s --timeout {patience} -- md5sum /blob"));
        assert!(recorded.number("pages") > 2048, "the disk's blocks count too: {recorded}");

        fs::write(host.path("metadata"), "mine").unwrap();
        let outside = format!("nc 192.0.0.1 {}", address.port());
        let mut vm = Value::Null;
        for (name, warm) in
            [("cold", String::new()), ("warm", format!("--http 80/ --timeout {patience}"))]
        {
            host.ok(&format!("pool create p --snapshot s --size 1 --wait {warm}"));
            signal(host.daemon_pid(), SIGKILL);
            vm = host.json(&format!(
                "pool take p --name {name} --metadata metadata -p 0:80 --allow {address} {}",
                Host::timeout_flags()
            ));
            host.ok("pool rm p");
            assert_eq!(
                (&vm["from_pool"], get(&vm, "/who")),
                (&true.into(), format!("{name} mine"))
            );
            assert_eq!(host.sh(name, &outside), "outside");
        }

        host.sh("warm", "echo changed > /www/index.html");
        fs::write(host.path("bad"), "fail").unwrap();
        let error = host.exits(1, "snapshot restore s --replace warm --metadata bad");
        assert_has(&error, "post-restore hook failed");
        assert_eq!(get(&vm, "/"), "changed");
        assert_eq!(host.clone_of("s --replace warm")["ports"], vm["ports"]);
        assert_eq!(
            [get(&vm, "/"), get(&vm, "/who"), host.sh("warm", &outside)],
            ["hello", "warm mine", "outside"]
        );
    });
}

#[test]
fn forks_have_their_own_disks_and_identities_and_outlive_their_parent() {
    with_linux(|| {
        let host = Host::with_booted();
        fs::write(host.path("secret"), "the parent's").unwrap();
        host.run_image("busybox --name root --metadata secret --ready-port 80");
        host.sh(
            "root",
            "echo 'head -c 16 /dev/urandom | xxd -p > /www/random' > /tmp/post-restore",
        );
        let (mut parent, mut expected) = ("root".to_owned(), String::new());
        let mut randoms = std::collections::HashSet::new();
        for name in ["child", "grandchild", "great-grandchild"] {
            host.sh(&parent, &format!("hostname >> /line; seq 9999 > /{parent}; sync"));
            expected += &format!("{parent}\n");
            let vm = host
                .json(&format!("fork {parent} --name {name} -p 0:80 {}", Host::timeout_flags()));
            assert!(randoms.insert(get(&vm, "/random")));
            host.sh(&parent, &format!("echo later >> /line; rm /{parent}; sync"));
            assert_eq!(host.sh(name, "wc -c < /run/mvm/metadata"), "0");
            parent = name.to_owned();
        }
        assert_eq!(host.sh("root", "cat /run/mvm/metadata"), "the parent's");
        host.ok("stop root child grandchild");
        host.ok(&format!("snapshot create {parent} s"));
        host.clone_of("s --name clone");
        let check = format!(
            "{DROP_CACHES}; for f in root child grandchild; do seq 9999 | cmp - /$f; done; cat /line"
        );
        for vm in [&parent, "clone"] {
            assert_eq!(host.sh(vm, &check), expected.trim_end());
        }
    });
}

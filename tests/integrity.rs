//! Nothing gives up a good copy for a damaged one, private data cannot be guessed, and the store can
//! be collected and checked whatever state it is in.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::support::*;

const MIB: usize = 1 << 20;

fn largest(host: &Host, folder: &str) -> PathBuf {
    files(&host.path(&format!("home/store/{folder}"))).remove(0)
}

/// A pack's chunks end with its map's leaves and then its section.
fn flip_chunk_from_end(host: &Host, from_end: usize) {
    let path = largest(host, "packs");
    let mut pack = fs::read(&path).unwrap();
    let number = |at: usize| u32::from_le_bytes(pack[at..at + 4].try_into().unwrap()) as usize;
    let index_end = pack.len() - 44;
    let data_end = index_end - 36 * number(index_end);
    let after: usize = (0..from_end).map(|n| number(index_end - 36 * n - 4)).sum();
    pack[data_end - after - 1] ^= 1;
    fs::write(path, pack).unwrap();
}

/// `verify` must name no snapshot or image but `damaged`.
#[track_caller]
fn assert_only_damaged(host: &Host, damaged: &[&str]) {
    let report = host.output("--json store verify --deep").stdout;
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    for problem in report["problems"].as_array().unwrap() {
        let users = ["snapshots", "images"].map(|kind| problem[kind].as_array().unwrap());
        let mut users = users.into_iter().flatten();
        assert!(users.all(|name| damaged.contains(&name.as_str().unwrap())), "{report}");
    }
}

#[track_caller]
fn assert_restores(host: &Host, snapshot: &str, answer: &str) {
    host.ok(&format!("snapshot restore {snapshot} --name check --eager"));
    assert_eq!(host.ask("check", "v"), answer);
    host.ok("stop check");
}

#[test]
fn an_eager_clone_is_saved_from_memory_whatever_its_base_has_lost() {
    needs_kvm!();
    let damages: [fn(&Host); 5] = [
        |host| flip_a_bit(&largest(host, "packs")),
        |host| flip_chunk_from_end(host, 1),
        |host| flip_chunk_from_end(host, 0),
        |host| fs::remove_file(largest(host, "packs")).unwrap(),
        |host| fs::remove_file(largest(host, "locations")).unwrap(),
    ];
    for damage in damages {
        let host = Host::new();
        host.snapshot("base", TINY);
        host.ok("snapshot restore base --name vm --eager");
        damage(&host);
        host.ok("snapshot create vm saved --stop");
        assert_only_damaged(&host, &["base"]);
        host.make_cold();
        assert_restores(&host, "saved", "OK 2");
    }
}

#[test]
fn a_vm_goes_on_if_a_disk_is_damaged_that_its_host_lacks_and_is_saved_if_the_host_has_it() {
    needs_kvm!();
    let host = Host::new();
    fs::write(host.path("disk"), noise("disk", 2 * MIB)).unwrap();
    host.ok("image import disk data --raw");
    let pack = largest(&host, "packs");
    host.ok(&format!(
        "run -d --name vm --kernel '{}' --disk data --memory 32 --ready-line READY \
         --ready-timeout 4m --cmdline 'witness.heap=6 witness.hot=1'",
        witness()
    ));
    host.ok("snapshot create vm base");
    flip_a_bit(&pack);
    for line in ["vm saved --stop", "vm base --force"] {
        assert_has(&host.fails(&format!("snapshot create {line}")), "is damaged");
    }
    assert_eq!(host.names("snapshot list"), ["base"]);
    assert_eq!(host.ask("vm", "v"), "OK 1");

    flip_a_bit(&pack);
    host.ok("snapshot restore base --name eager --eager");
    flip_a_bit(&pack);
    host.ok("snapshot create eager saved --stop");
    assert_only_damaged(&host, &["base", "data"]);
    host.make_cold();
    assert_restores(&host, "saved", "OK 1");
}

#[test]
fn a_good_copy_in_a_cache_hides_no_damage_in_the_bucket() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (host, file) = (Host::on(&bucket), tempfile::NamedTempFile::new().unwrap());
    host.snapshot("base", TINY);
    host.ok("snapshot pull base");
    host.ok("snapshot restore base --name vm --no-prefetch");
    let pack = bucket.keys().into_iter().find(|key| key.starts_with("packs/")).unwrap();
    bucket.curl(&["-o", file.path().to_str().unwrap()], &pack);
    flip_a_bit(file.path());
    bucket.curl(&["-T", file.path().to_str().unwrap()], &pack);
    host.ok("snapshot create vm saved --stop");
    assert_restores(&Host::on(&bucket), "saved", "OK 2");
}

#[test]
fn a_snapshot_that_is_taken_again_shares_no_damage() {
    needs_kvm!();
    // The VM's own last snapshot, that of a VM that booted alike, and the VM's base.
    for (vm, name) in [("source", "s"), ("source", "new"), ("twin", "new"), ("clone", "new")] {
        let host = Host::new();
        host.boot("source", TINY);
        host.ok("snapshot create source s");
        match vm {
            "twin" => drop(host.boot(vm, TINY)),
            "clone" => drop(host.ok("snapshot restore s --name clone --eager")),
            _ => {}
        }
        flip_a_bit(&largest(&host, "packs"));
        host.ok(&format!("snapshot create {vm} {name} --force"));
        assert_only_damaged(&host, if name == "s" { &[] } else { &["s"] });
        host.make_cold();
        assert_restores(&host, name, "OK 1");
    }
}

#[test]
fn a_live_snapshot_reads_back_nothing_that_its_vm_has_not_touched() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("base", SMALL);
    let proxy = HttpProxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.ok("snapshot restore base --name vm --no-prefetch");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    let (sender, ranges) = std::sync::mpsc::channel();
    proxy.set_rule(move |request| {
        let range = request.header("range").filter(|_| request.line().contains("/packs/"));
        if let Some((first, last)) = range.and_then(|it| it["bytes=".len()..].split_once('-')) {
            let _ = sender.send(last.parse::<u64>().unwrap() - first.parse::<u64>().unwrap());
        }
        ProxyAction::Pass
    });
    host.ok("snapshot create vm first");
    host.ok("snapshot create vm second");
    let read: u64 = ranges.try_iter().sum();
    assert!(read * 4 < host.json("store stats").number("stored_bytes"), "{read} bytes were read");
}

#[test]
fn neither_a_tag_nor_pruning_gives_up_a_sound_snapshot_for_a_damaged_one() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    host.ok("snapshot create vm old --label app=web");
    let before = files(&host.path("home/store/packs"));
    host.ask("vm", "w");
    host.ok("snapshot create vm new --label app=web --stop");
    let packs = files(&host.path("home/store/packs"));
    flip_a_bit(packs.iter().find(|pack| !before.contains(pack)).unwrap());

    assert_has(&host.fails("snapshot tag new old --force"), "is damaged");
    assert_has(&host.fails("snapshot prune --filter app=web --keep 1"), "mvm snapshot rm new");
    assert_restores(&host, "old", "OK 1");
}

#[test]
fn an_image_that_is_imported_again_is_repaired_and_shares_no_damage() {
    for (name, damaged) in [("data", &[][..]), ("other", &["data"])] {
        let host = Host::new();
        fs::write(host.path("disk"), noise("disk", MIB)).unwrap();
        host.ok("image import disk data --raw");
        flip_a_bit(&largest(&host, "packs"));
        host.ok(&format!("image import disk {name} --raw"));
        assert_only_damaged(&host, damaged);
        assert_has(&host.ok(&format!("image import disk {name} --raw")), "is up to date");
    }
}

#[test]
fn pruning_needs_a_policy_and_spares_a_tag_that_only_inherited_the_label() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    host.ok("snapshot create vm s --label app=web");
    assert_has(&host.exits(2, "snapshot prune --filter app=web"), "--keep");
    let (status, reply) = host.http("POST", "/v1/store/prune", r#"{"filters": [["app", "web"]]}"#);
    assert_eq!((status, host.names("snapshot list")), (400, vec!["s".to_owned()]), "{reply}");

    assert_eq!(host.json("snapshot tag s stable")["labels"], json!({"app": "web"}));
    host.ok("snapshot tag s given --label app=web");
    host.ok("snapshot tag s nightly --label channel=nightly");
    host.ok("snapshot copy stable --to other");
    for store in ["", "--store other"] {
        host.ok(&format!("snapshot prune --filter app=web --keep 0 {store}"));
    }
    assert_eq!(host.names("snapshot list --filter app=web"), ["nightly", "stable"]);
    assert_eq!(host.names("snapshot list --store other"), ["stable"]);
    host.ok("snapshot prune --filter app=web --filter channel=nightly --older-than 0");
    assert_eq!(host.names("snapshot list"), ["stable"]);
}

#[test]
fn pruning_counts_the_names_of_one_snapshot_once_and_says_which_it_spares() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    for name in ["s1", "s2", "s3"] {
        host.ask("vm", "r");
        host.ok(&format!("snapshot create vm {name} --label a=b"));
    }
    host.ok("snapshot tag s3 tag --label a=b");
    host.ok("snapshot prune --filter a=b --keep 2");
    assert_eq!(host.names("snapshot list"), ["s2", "s3", "tag"]);
    host.ok("snapshot prune --filter a=b --keep 1");
    assert_eq!(host.names("snapshot list"), ["s3", "tag"]);

    host.ok("snapshot export s3 file");
    host.ok("snapshot import file twin");
    assert_has(&host.exits(0, "snapshot prune --filter a=b --keep 0"), "spared s3, twin");
    assert_eq!(host.json("snapshot prune --filter a=b --keep 0")["spared"], json!(["s3", "twin"]));
}

/// Writes an image of the folder `root` as the OCI layout `layout`, and serves it as a registry.
/// Returns its reference there, and the digests of its layer and its manifest.
fn publish_image(host: &Host) -> (String, [String; 2]) {
    let blobs = host.path("layout/blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    let add = |media_type: &str, text: String| {
        fs::write(host.path("blob"), &text).unwrap();
        let sum = run(Command::new("sha256sum").arg(host.path("blob")))[..64].to_owned();
        fs::rename(host.path("blob"), blobs.join(&sum)).unwrap();
        let media_type = format!("application/vnd.oci.image.{media_type}");
        json!({"mediaType": media_type, "digest": format!("sha256:{sum}"), "size": text.len()})
    };
    let tar =
        run(Command::new("tar").args(["--format=ustar", "-cC"]).arg(host.path("root")).arg("."));
    let layer = add("layer.v1.tar", tar);
    let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
    let config = json!({"architecture": "amd64", "os": "linux", "rootfs": rootfs});
    let config = add("config.v1+json", config.to_string());
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": [layer]}).to_string();
    let listed = add("manifest.v1+json", manifest.clone());
    let index = json!({"schemaVersion": 2, "manifests": [listed]});
    fs::write(host.path("layout/index.json"), index.to_string()).unwrap();
    fs::write(host.path("layout/oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
    let address = serve(move |request| {
        let path = request.line().split(' ').nth(1).unwrap();
        match path.split_once("/blobs/sha256:") {
            Some((_, sum)) => (200, fs::read_to_string(blobs.join(sum)).unwrap()),
            None => (200, manifest.clone()),
        }
    });
    (format!("{address}/app"), [layer, listed].map(|it| it.text("digest")[7..].to_owned()))
}

/// A second tenant who imports a right guess must learn nothing from the sizes, ids or hints.
#[test]
fn only_an_anonymous_pull_lets_a_reader_of_an_encrypted_store_confirm_a_guess() {
    let host = Host::new();
    let text: String = noise("secret", MIB / 4).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::create_dir(host.path("root")).and(fs::write(host.path("root/secret"), text)).unwrap();
    run(Command::new("tar")
        .args(["-cf", "root.tar", "-C", "root", "."])
        .current_dir(host.path("")));
    let (reference, digests) = publish_image(&host);
    host.ok("key generate owner");
    host.ok("key generate guesser");

    let pull = format!("pull {reference} --name");
    let sources = ["import --raw root/secret", "import root", "import root.tar", "import layout"];
    for (number, source) in sources.into_iter().chain([&*pull]).enumerate() {
        let line = |tenant| format!("--store store{number} --key {tenant} image {source} {tenant}");
        let [own, guess] = ["owner", "guesser"].map(|tenant| host.json(&line(tenant)));
        let store = contents(&host.path(&format!("store{number}")));
        let shows = |digest: &String| {
            store.values().any(|it| it.windows(64).any(|part| part == digest.as_bytes()))
        };
        let clues = [
            guess.number("stored_bytes") * 2 < own.number("stored_bytes"),
            guess["id"] == own["id"],
            digests.iter().any(shows),
            !files(&host.path(&format!("store{number}/image-latest"))).is_empty(),
        ];
        assert_eq!(clues, [source == pull; 4], "{source}");
        assert_has(&host.ok(&line("owner")), "is up to date");
    }
}

fn write_firecracker_state(host: &Host, state: Vec<u8>) {
    let sum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Redis, &state);
    fs::write(host.path("state"), [state, sum.to_le_bytes().to_vec()].concat()).unwrap();
}

#[test]
fn the_memory_of_a_deep_check_does_not_grow_with_the_number_of_names() {
    let host = Host::new();
    write_firecracker_state(&host, noise("state", MIB));
    fs::write(host.path("memory"), noise("memory", MIB)).unwrap();
    host.ok("snapshot import s --firecracker-state state --firecracker-memory memory");
    let names = host.path("home/store/names");
    (1..300).for_each(|n| fs::hard_link(names.join("s"), names.join(format!("s{n}"))).unwrap());
    assert_eq!(host.json("store verify --deep").number("snapshots"), 300);
    let status = fs::read_to_string(format!("/proc/{}/status", host.daemon_pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: usize = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(peak_kib << 10 < 200 * MIB, "the daemon reached {peak_kib} KiB");
}

#[test]
fn a_firecracker_memory_file_that_is_cut_off_at_a_whole_mib_is_refused() {
    let (host, magic) = (Host::new(), 0x0710_1984_8664_0000u64);
    let word = u64::to_le_bytes;
    let files = "--firecracker-state state --firecracker-memory memory --force";
    // How releases 1.6, 1.14 and 1.15 begin the state of a guest with so many MiB.
    for (start, mib) in [
        ([&word(magic | 1)[..], &[9, 0], &word(2)].concat(), 2),
        ([&word(magic)[..], &word(5), b"8.0.0", &word(2)].concat(), 2),
        ([&[0][..], &word(magic), b"\x059.0.0", &[6, 2]].concat(), 2),
        ([&[0][..], &word(magic), b"\x0610.0.0", &[4, 0, 2]].concat(), 512),
    ] {
        write_firecracker_state(&host, [start, noise("state", 500)].concat());
        let memory = File::create(host.path("memory")).unwrap();
        memory.set_len((mib - 1) << 20).unwrap();
        assert_has(&host.fails(&format!("snapshot import cut {files}")), "it is cut off");
        memory.set_len(mib << 20).unwrap();
        host.ok(&format!("snapshot import whole {files}"));
    }
    assert_eq!(host.names("snapshot list"), ["whole"]);
}

#[test]
fn a_collection_frees_a_disk_that_has_no_free_block() {
    let mut host = Host::new();
    let disk = SmallDisk::new(&host);
    host.set("MVM_STORE", disk.path.join("store"));
    // `kept` uses a third of the pack of `sparse`, and there is room to compact that only after
    // the pack of `dead` has gone.
    for (name, seed, mib) in [("dead", "dead", 2), ("sparse", "kept", 3), ("kept", "kept", 1)] {
        fs::write(host.path(name), noise(seed, mib * MIB)).unwrap();
        host.ok(&format!("image import {name} {name} --raw"));
    }
    host.ok("image rm dead sparse");
    let mut filler = disk.fill();

    assert_eq!(host.json("store gc --grace 0 --dry-run").number("compacted_packs"), 1);
    assert_has(&host.exits(0, "store gc"), "--grace 0 frees that now");
    let done = host.json("store gc --grace 0");
    assert!(done.number("deleted_bytes") > 5 << 20 && done["compacted_packs"] == 1, "{done}");
    filler.write_all(&vec![1; 3 * MIB]).unwrap();
    assert_eq!(host.json("store verify --deep").number("images"), 1);
}

#[test]
fn a_disk_that_is_too_full_for_a_lease_still_restores() {
    needs_kvm!();
    let mut host = Host::new();
    let disk = SmallDisk::new(&host);
    host.set("MVM_STORE", disk.path.join("store"));
    host.snapshot("s", TINY);
    host.ok("shutdown --discard");
    disk.fill();
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    host.ok("shutdown --discard");
}

fn import_and_remove_an_image(host: &Host) {
    fs::write(host.path("disk"), noise("disk", MIB)).unwrap();
    host.ok("image import disk data --raw");
    host.ok("image rm data");
}

#[test]
fn a_collection_in_a_versioned_bucket_reports_no_bytes_as_freed() {
    let plain = Bucket::new();
    let name = format!("versioned-{}", plain.url.rsplit('/').next().unwrap());
    let bucket = Bucket { url: format!("s3://{name}"), ..plain };
    bucket.curl(&["-X", "PUT"], "");
    let enable = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    bucket.curl(&["-X", "PUT", "-d", enable], "?versioning=");
    let host = Host::on(&bucket);
    import_and_remove_an_image(&host);
    assert_has(&host.exits(0, "store gc --grace 0 --dry-run"), "lifecycle rule");
    let done = host.json("store gc --grace 0");
    assert_eq!((done.number("deleted_objects"), done.number("deleted_bytes")), (2, 0));
    assert!(done.number("noncurrent_bytes") > 1 << 20);
}

#[test]
fn a_shutdown_leaves_no_notice_of_a_collection_behind() {
    let bucket = Bucket::new();
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    import_and_remove_an_image(&host);
    let (daemon, has_notice) =
        (host.daemon_pid(), || bucket.keys().iter().any(|key| key.starts_with("collectors/")));
    proxy.hold_request_with("/packs/");
    let mut collect = host.spawn("store gc --grace 0");
    proxy.wait_until_reached();
    assert!(has_notice());
    collect.kill().and(collect.wait()).unwrap();
    signal(daemon, Signal::SIGTERM);
    wait_until("it drains, or has gone", || !host.output("health").status.success());
    assert_has(&host.exits(1, "health"), "draining");
    proxy.release();
    wait_until("it has gone", || !is_alive(daemon));
    assert!(!has_notice());
}

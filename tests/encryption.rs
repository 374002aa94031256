//! Keys from files and from KMS.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use base64::prelude::*;
use nix::unistd::{Whence, lseek};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

fn keyed(mut host: Host) -> Host {
    host.ok("key generate key");
    host.set("MVM_KEY", "key");
    host
}

fn has(bytes: &[u8], marker: &[u8]) -> bool {
    bytes.windows(marker.len()).any(|window| window == marker)
}

/// For each file under a folder that has the marker, the first part of its path.
fn leaks(folder: &Path, marker: &[u8]) -> Vec<String> {
    let leaking = contents(folder).into_iter().filter(|(_, bytes)| has(bytes, marker));
    leaking
        .map(|(path, _)| {
            path.strip_prefix(folder)
                .unwrap()
                .components()
                .next()
                .unwrap()
                .as_os_str()
                .display()
                .to_string()
        })
        .collect()
}

#[test]
fn no_marker_from_memory_disk_or_devices_is_in_any_object_cache_or_export() {
    needs_kvm!();
    // They are from the command line, a disk, the initramfs and the name of a device. A short one
    // would turn up in ciphertext by chance.
    let markers: [&[u8]; 4] =
        [b"marker-of-memory", &noise("disk", 4096)[..24], &noise("memory", 12), b"virtio-vsock"];
    for (key, compression) in [("none", "off"), ("key", "off"), ("key", "on")] {
        let bucket = Bucket::new();
        let mut host = keyed(Host::on(&bucket));
        host.set("MVM_KEY", key);
        host.set("MVM_COMPRESSION", compression);
        fs::write(host.path("disk"), noise("disk", 1 << 20)).unwrap();
        fs::write(host.path("initrd"), noise("memory", 1 << 20)).unwrap();
        host.ok("image import disk disk --raw");
        host.ok(&format!(
            "run -d --name source --kernel '{}' --initrd initrd --disk disk --memory 32 --ready-line READY \
             --cmdline 'witness.heap=6 witness.hot=2 marker-of-memory'",
            witness()
        ));
        host.ok("snapshot create source s --stop");
        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 1");
        wait_until("a working set is learned", || {
            !files(&host.path("home/cache/working-sets")).is_empty()
        });
        host.record("s", "v");
        host.ok("snapshot pull s");
        fs::create_dir_all(host.path("seen/exports")).unwrap();
        host.ok("snapshot export s seen/exports/s");
        for key in bucket.keys().iter().filter(|key| !key.starts_with("leases/")) {
            bucket.curl(
                &["--create-dirs", "-o", host.path(&format!("seen/{key}")).to_str().unwrap()],
                key,
            );
        }
        host.ok("shutdown --discard");
        fs::rename(host.path("home/cache"), host.path("seen/cache")).unwrap();

        // Without a key, the same search finds each.
        for (marker, places) in markers.iter().zip([
            ["packs", "cache"],
            ["packs", "cache"],
            ["packs", "exports"],
            ["names", "exports"],
        ]) {
            let found = leaks(&host.path("seen"), marker);
            let is_right = if key == "none" {
                places.iter().all(|it| found.contains(&it.to_string()))
            } else {
                found.is_empty()
            };
            assert!(is_right, "{marker:?} is in {found:?} with the key {key}");
        }
    }
}

#[test]
fn a_wrong_or_missing_key_and_a_forged_manifest_have_their_own_errors_and_change_nothing() {
    needs_kvm!();
    let host = keyed(Host::new());
    assert_eq!(host.path("key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for (path, cause) in
        [("key", "may be a key"), ("new/", "names a folder"), ("no/key", "folder does not exist")]
    {
        assert_has(&host.fails(&format!("key generate {path}")), cause);
    }
    host.ok("key generate other");
    for line in ["ps --key", "key change", "snapshot copy s --to x --to-key"] {
        assert!(!host.exits(2, &format!("{line} mvm-key-1:5ec2e7")).contains("5ec2e7"));
    }
    host.boot("source", TINY);
    host.ok("snapshot create source s --label a=b");
    host.ok("snapshot create source plain --key none --store elsewhere");
    host.ok("snapshot create source foreign --key other --store elsewhere");
    host.restore("s", "vm");
    for name in ["plain", "foreign"] {
        fs::copy(
            host.path(&format!("elsewhere/names/{name}")),
            host.path(&format!("home/store/names/{name}")),
        )
        .unwrap();
    }
    let mut forged = fs::read(host.path("home/store/names/s")).unwrap();
    fs::write(host.path("home/store/names/renamed"), &forged).unwrap();
    forged.truncate(forged.len() - 32);
    *forged.last_mut().unwrap() ^= 1;
    fs::write(
        host.path("home/store/names/forged"),
        [&forged[..], blake3::hash(&forged).as_bytes()].concat(),
    )
    .unwrap();

    wait_until("the clone has its lease", || !files(&host.path("home/store/leases")).is_empty());
    let before = contents(&host.path("home/store"));
    for (flag, expected) in [
        ("none", "give its key with --key"),
        ("other", "is encrypted with the key"),
        ("absent", "cannot use the key"),
        ("home/store/mvm-store.json", "holds no key"),
    ] {
        for command in [
            "restore s",
            "inspect s",
            "rm s",
            "tag s t",
            "export s file",
            "copy s --to new",
            "create source s --force",
            "prune --filter a=b --keep 0",
            "diff s s",
        ] {
            assert_has(&host.fails(&format!("snapshot {command} --key {flag}")), expected);
        }
    }
    assert_has(&host.fails("snapshot create source new --key none"), "the store");
    assert_has(
        &host.fails("snapshot create vm new --key none --store new"),
        "the VM vm is encrypted",
    );
    for command in ["copy plain --store elsewhere --key none", "copy s --to-key none"] {
        let refusal = host.fails(&format!("snapshot {command} --to home/store --force"));
        assert_has(&refusal, "give --to-key a key");
    }
    fs::copy(host.path("key"), host.path("twin")).unwrap();
    assert_has(&host.fails("key change twin"), "are the same");
    for (name, expected) in [
        ("plain", "is not encrypted"),
        ("foreign", "is encrypted with"),
        ("renamed", "fails authentication"),
        ("forged", "fails authentication"),
    ] {
        assert_has(&host.fails(&format!("snapshot restore {name}")), expected);
    }
    assert!(
        contents(&host.path("home/store")) == before
            && !host.path("file").exists()
            && !host.path("new").exists()
    );
    assert_eq!(host.names("ps"), ["source", "vm"]);

    host.ok("snapshot rm plain foreign renamed forged --force");
    assert_eq!(host.json("snapshot list --key none")[0]["encrypted"], true);
    assert_eq!(host.json("store verify --deep --key none").number("locked"), 1);
    host.ok("store gc --grace 0 --key none");
    signal(host.inspect("vm").number("handler_pid"), SIGKILL);
    fs::remove_file(host.path("key")).unwrap();
    assert_eq!(host.ask("vm", "v"), "OK 1");
}

/// A stand-in for KMS. Returns its URL, and the calls that it has had.
fn kms() -> (String, Arc<Mutex<Vec<String>>>) {
    let (calls, issued) = (Arc::new(Mutex::new(Vec::new())), Mutex::new(HashMap::new()));
    let seen = calls.clone();
    let address = serve(move |request| {
        let (body, mut issued): (Value, _) =
            (serde_json::from_slice(&request.body).unwrap(), issued.lock());
        let (key, call) = (body.text("KeyId").to_owned(), request.header("x-amz-target").unwrap());
        seen.lock().push(call.to_owned());
        let error = |kind: &str| (400, json!({"__type": kind, "message": "No"}).to_string());
        if key.ends_with("denied") {
            return error("AccessDeniedException");
        }
        let new = BASE64_STANDARD.encode(issued.len().to_string());
        let wrapped = body["CiphertextBlob"].as_str().map_or_else(
            || {
                issued.insert(new.clone(), (key.clone(), body["EncryptionContext"].clone()));
                new
            },
            str::to_owned,
        );
        match issued.get(&wrapped) {
            Some((own, _)) if *own != key => error("IncorrectKeyException"),
            Some((_, context)) if *context == body["EncryptionContext"] => {
                let plain = BASE64_STANDARD.encode(noise(&wrapped, 32));
                (200, json!({"KeyId": format!("arn:{key}"), "CiphertextBlob": wrapped, "Plaintext": plain}).to_string())
            }
            _ => error("InvalidCiphertextException"),
        }
    });
    (format!("http://{address}"), calls)
}

#[test]
fn a_tenant_moves_from_a_file_to_kms_without_a_pack_being_rewritten() {
    needs_kvm!();
    let (mut host, (url, calls)) = (keyed(Host::new()), kms());
    for (name, value) in [
        ("AWS_ENDPOINT_URL_KMS", &*url),
        ("AWS_ACCESS_KEY_ID", "a"),
        ("AWS_SECRET_ACCESS_KEY", "b"),
    ] {
        host.set(name, value);
    }
    host.snapshot("s", TINY);
    let pages = host.record("s", "r")["pages"].clone();
    let data = || {
        ["packs", "locations", "working-sets"]
            .map(|it| contents(&host.path(&format!("home/store/{it}"))))
    };
    let before = data();
    assert_has(&host.fails("key change kms:alias/denied"), "AccessDeniedException");
    assert_eq!(host.json("key change kms:alias/mine").number("snapshots"), 1);
    assert!(data() == before);
    assert_has(&host.fails("snapshot restore s"), "encrypted with the key arn:alias/mine");
    assert_has(
        &host.fails("snapshot restore s --key kms:alias/other"),
        "and not with kms:alias/other",
    );

    host.unset("MVM_KEY");
    host.configure("key = 'kms:alias/mine'");
    calls.lock().clear();
    for vm in ["one", "two"] {
        host.restore("s", vm);
        assert_eq!(host.ask(vm, "v"), "OK 2");
    }
    assert_eq!(host.json("snapshot inspect s")["working_set"]["pages"], pages);
    assert_eq!(*calls.lock(), ["TrentService.Decrypt"]);
    assert_eq!(host.json("--key key key change kms:alias/mine").number("already"), 1);
}

#[test]
fn an_image_is_listed_as_locked_without_its_key() {
    let host = keyed(Host::new());
    fs::write(host.path("disk"), [1; 4096]).unwrap();
    host.ok("image import disk data --raw");
    for (flag, kind) in [("", "raw disk"), ("--key none", "locked")] {
        assert_has(&host.ok(&format!("image list {flag}")), kind);
        assert_eq!(host.json(&format!("image list {flag}"))[0]["locked"], kind == "locked");
    }
}

mod long {
    use super::*;

    #[test]
    fn a_guests_writes_to_its_disk_are_encrypted_in_its_overlay_and_survive_forks_and_snapshots() {
        with_linux(|| {
            let mut host = Host::with_booted();
            host.ok("key generate key");
            host.ok("snapshot copy booted --to sealed --to-key key");
            host.set("MVM_STORE", "sealed");
            host.set("MVM_KEY", "key");
            let pid = host.clone_of("booted --name vm").number("pid");
            host.sh("vm", "yes marker-of-the-overlay | head -n 9999 > /file; sync");
            let overlays =
                fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|entry| entry.unwrap().path());
            let overlay = overlays.into_iter().find(|it| {
                it.read_link().is_ok_and(|to| to.to_string_lossy().contains("overlay-"))
            });
            let (file, mut written, mut next) =
                (fs::File::open(overlay.unwrap()).unwrap(), Vec::new(), 0);
            while let Ok(start) = lseek(&file, next, Whence::SeekData) {
                let mut page = [0; 4096];
                // The overlay's key follows its last page, and is shorter than one.
                let len = file.read_at(&mut page, start.cast_unsigned()).unwrap();
                written.extend(&page[..len]);
                next = start + 4096;
            }
            assert!(written.len() > 200_000 && !has(&written, b"marker-of"));

            host.ok(&format!("fork vm --name child {}", Host::timeout_flags()));
            host.ok("snapshot create child s --stop");
            host.clone_of("s --name clone");
            assert_eq!(
                host.sh(
                    "clone",
                    "echo 3 > /proc/sys/vm/drop_caches; grep -c ^marker-of-the-overlay$ /file"
                ),
                "9999"
            );
        });
    }
}

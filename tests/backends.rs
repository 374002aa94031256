//! Stores, key services and cache servers that are away, busy, or unlike Amazon's.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use base64::prelude::*;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

const IMPORT: &str = "image import disk data --raw";

/// Gives the host a small file for `IMPORT`.
fn with_disk(host: Host) -> Host {
    fs::write(host.path("disk"), noise("disk", 64 << 10)).unwrap();
    host
}

/// Reads a command's standard error up to the line that says that it waits.
fn wait_for_notice(command: &mut Child, cause: &str) {
    let mut line = String::new();
    BufReader::new(command.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_has(&line, "waiting to try again");
    assert_has(&line, cause);
}

#[track_caller]
fn assert_succeeds(command: Child) {
    let output = command.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_store_that_is_unmounted_or_covered_by_another_takes_no_write_and_its_vm_goes_on() {
    needs_kvm!();
    let host = with_disk(Host::new());
    let [store, away, other] = ["home/store", "away", "other"].map(|it| host.path(it));
    host.snapshot("s", TINY);
    host.ok("snapshot export s file");
    host.ok("snapshot copy s --to other");
    host.ok("shutdown --discard");
    host.boot("booted", TINY);
    host.ok("snapshot restore s --name vm --no-prefetch --fault-timeout 1h");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    let refuses_all = |cause: &str| {
        let before = contents(&store);
        for line in [
            IMPORT,
            "snapshot create booted t",
            "snapshot import file t",
            "snapshot copy s --store other --to home/store --force",
            "snapshot rm s",
            "store gc --grace 0",
            "store rotate-salt",
        ] {
            assert_has(&host.fails(line), cause);
        }
        assert!(contents(&store) == before);
    };

    fs::rename(&store, &away).unwrap();
    fs::create_dir(&store).unwrap();
    refuses_all("unmounted or moved");
    host.ok("console vm --send v");
    assert_has(host.wait_for_state("vm", "stalled").text("stall_reason"), "unmounted or moved");

    // Neither the next daemon nor the next handler has seen the right store.
    let handler = host.inspect("vm").number("handler_pid");
    host.ok("shutdown --keep-vms");
    signal(handler, SIGKILL);
    fs::rename(&other, &store).unwrap();
    run(std::process::Command::new("cp").arg("-a").args([&store, &other]));
    refuses_all("another store is there");
    wait_until("the VM waits for the right store", || {
        let vm = host.wait_for_state("vm", "stalled");
        vm.text("stall_reason").contains("another store is there")
    });

    host.remove("home/store");
    fs::rename(&away, &store).unwrap();
    wait_until("the guest has checked its memory", || host.ok("logs vm").contains("OK 3"));
    host.ok(IMPORT);
}

#[test]
fn a_store_that_was_deleted_is_made_anew_only_once_it_is_forgotten() {
    let bucket = Bucket::new();
    for (host, is_remote) in [(Host::new(), false), (Host::on(&bucket), true)] {
        let host = with_disk(host);
        host.ok(IMPORT);
        // A new salt does not make it another store.
        host.ok("store rotate-salt");
        host.ok("shutdown --discard");
        assert_eq!(host.names("image list"), ["data"]);
        if is_remote {
            bucket.keys().iter().for_each(|key| drop(bucket.curl(&["-X", "DELETE"], key)));
        } else {
            host.remove("home/store");
        }
        for line in [IMPORT, "image list"] {
            assert_has(&host.fails(line), "run `mvm store forget`");
        }
        assert!(bucket.keys().is_empty() && !host.path("home/store").exists());

        assert_eq!(host.json("store forget")["was_known"], true);
        assert_eq!(host.json("store forget")["was_known"], false);
        host.ok(IMPORT);
        host.ok("store verify --deep");
    }
}

#[test]
fn a_store_that_a_vm_or_a_pool_uses_is_neither_forgotten_nor_replaced_for_want_of_a_record() {
    needs_kvm!();
    let host = with_disk(Host::new());
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    host.ok("pool create p --snapshot s --size 0");
    assert_has(&host.fails("store forget"), "the VM vm, the pool p");
    assert_eq!(host.http("POST", "/v1/store/forget", "").0, 409);
    host.ok("pool rm p");

    // 0.1.0 kept no record of its stores.
    let lose_store_and_record = |user: &str| {
        host.ok("shutdown --keep-vms");
        fs::rename(host.path("home/store"), host.path("away")).unwrap();
        host.remove("home/known-stores");
        assert_has(&host.fails(IMPORT), "unmounted or moved");
        assert_has(&host.fails("store forget"), user);
        let diagnosis = String::from_utf8(host.output("doctor").stdout).unwrap();
        assert_has(&diagnosis, "remedy: mount the store");
        fs::rename(host.path("away"), host.path("home/store")).unwrap();
    };
    lose_store_and_record("the VM vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    host.ok("stop vm");
    host.ok("pool create p --snapshot s --size 0");
    lose_store_and_record("the pool p");
    host.ok("pool rm p");
    assert_eq!(host.json("store forget")["was_known"], true);
}

#[test]
fn a_store_whose_salt_the_first_release_has_rotated_is_mended_as_the_error_says() {
    let host = with_disk(Host::new());
    host.ok(IMPORT);
    let path = host.path("home/store/mvm-store.json");
    let mut format: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let id = std::mem::replace(&mut format["salt"], json!("0".repeat(32)));
    fs::write(&path, format.to_string()).unwrap();
    assert_has(&host.fails("image list"), &format!("add \"id\": {id} to its mvm-store.json"));
    format["id"] = id;
    fs::write(&path, format.to_string()).unwrap();
    assert_eq!(host.names("image list"), ["data"]);
}

/// Throttles a snapshot at each of `steps` in turn, until it has said so and `time` has passed.
fn snapshot_is_throttled(config: &str, steps: &[&'static str], time: Duration) {
    let proxy = HttpProxy::new(&Bucket::new());
    let host = Host::on(&proxy.bucket);
    host.configure(config);
    host.boot("vm", TINY);
    for &step in steps {
        // From that step on every request is refused, the renewals of the lease too.
        let mut is_throttling = false;
        proxy.set_rule(move |request| {
            is_throttling |= request.line().contains(step);
            if is_throttling { ProxyAction::Refuse(503, "SlowDown") } else { ProxyAction::Pass }
        });
        let mut create = host.spawn("snapshot create vm s --force");
        wait_for_notice(&mut create, "SlowDown");
        std::thread::sleep(time);
        proxy.set_rule(|_| ProxyAction::Pass);
        assert_succeeds(create);
    }
    assert_has(&fs::read_to_string(host.path("home/run/service.log")).unwrap(), "waiting to try");
    host.restore("s", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 1");

    // A query has nothing to lose, so it does not wait.
    proxy.set_rule(|_| ProxyAction::Refuse(503, "SlowDown"));
    assert_has(&host.fails("snapshot list"), "SlowDown");
    proxy.set_rule(|_| ProxyAction::Pass);
}

#[test]
fn a_snapshot_outlasts_throttling_and_says_that_it_waits() {
    needs_kvm!();
    // The lease runs out meanwhile.
    snapshot_is_throttled("lease_time = '4s'", &["/packs/"], Duration::from_secs(3));
}

#[test]
fn a_bucket_in_another_region_is_followed_there() {
    for status in [301, 400] {
        let proxy = HttpProxy::new(&Bucket::new());
        let host = with_disk(Host::on(&proxy.bucket));
        proxy.set_rule(move |it| {
            match it.header("authorization").unwrap().contains("/eu-west-2/") {
                true => ProxyAction::Pass,
                false => ProxyAction::Redirect(status, "eu-west-2"),
            }
        });
        host.ok(IMPORT);
        proxy.set_rule(|_| ProxyAction::Refuse(301, "PermanentRedirect"));
        assert_has(&host.fails("image list"), "the bucket tests is in another region");
    }
}

#[test]
fn a_bucket_that_lists_only_whole_folders_and_refuses_to_delete_what_is_absent_will_do() {
    let bucket = Bucket::new();
    let proxy = HttpProxy::new(&bucket);
    let host = with_disk(Host::on(&proxy.bucket));
    proxy.set_rule(move |request| {
        let target = request.line().split(' ').nth(1).unwrap();
        let prefix = target.split(['?', '&']).find_map(|it| it.strip_prefix("prefix="));
        if prefix.is_some_and(|prefix| !prefix.ends_with("%2F")) {
            return ProxyAction::Refuse(400, "InvalidRequest");
        }
        let path = target.split('?').next().unwrap();
        let is_absent = || !bucket.keys().iter().any(|key| path.ends_with(key));
        match request.line().starts_with("DELETE") && is_absent() {
            true => ProxyAction::Refuse(404, "NoSuchKey"),
            false => ProxyAction::Pass,
        }
    });
    let id = host.json(IMPORT).text("id").to_owned();
    host.ok("store gc");
    proxy.bucket.curl(&["-X", "DELETE"], &format!("image-ids/{id}.data"));
    host.ok("image rm data");
    host.ok(IMPORT);
    host.ok(&format!("image rm {}", &id[..8]));
}

#[test]
fn no_store_is_made_on_a_server_that_ignores_conditions_or_loses_sight_of_a_write() {
    let bucket = Bucket::new();
    let proxy = HttpProxy::new(&bucket);
    let host = with_disk(Host::on(&proxy.bucket));
    proxy.set_rule(|it| {
        it.header("if-none-match").map_or(ProxyAction::Pass, |_| ProxyAction::Pretend)
    });
    assert_has(&host.fails(IMPORT), "ignores If-None-Match");

    // Each key keeps showing what was first written to it.
    let mut written = std::collections::HashSet::new();
    proxy.set_rule(move |it| {
        let is_write = it.line().starts_with("PUT") && it.header("if-none-match").is_none();
        let is_overwrite = is_write && !written.insert(it.line().to_owned());
        if is_overwrite { ProxyAction::Pretend } else { ProxyAction::Pass }
    });
    assert_has(&host.fails(IMPORT), "does not show a change");
    assert_eq!(bucket.keys(), [""; 0]);
}

#[test]
fn s3_is_reached_through_the_proxy_of_each_command() {
    let bucket = Bucket::new();
    let (proxy, seen) = (HttpProxy::new(&bucket), Arc::new(Mutex::new(Vec::new())));
    let heads = seen.clone();
    proxy.set_rule(move |it| {
        heads.lock().push(it.head.to_lowercase());
        if it.line().starts_with("CONNECT") {
            ProxyAction::Refuse(403, "No")
        } else {
            ProxyAction::Pass
        }
    });
    let asked = || std::mem::take(&mut *seen.lock()).concat();
    // Loopback addresses bypass a proxy. This one is not among them, and still leads to this machine.
    let server = format!("0.0.0.0:{}", bucket.address.port());
    let mut host = with_disk(Host::on(&bucket));
    host.ok("ps");
    host.set("HTTP_PROXY", format!("http://me:secret@{}", proxy.bucket.address));
    host.ok(IMPORT);
    assert_eq!(asked(), "");

    host.set("AWS_ENDPOINT_URL", format!("http://{server}"));
    assert_eq!(host.names("image list"), ["data"]);
    let heads = asked();
    assert_has(&heads, &format!("get http://{server}/tests/"));
    assert_has(&heads, "proxy-authorization: basic");
    for exceptions in ["example.invalid, 0.0.0.0", "*"] {
        host.set("NO_PROXY", exceptions);
        host.ok("image list");
        assert_eq!(asked(), "");
    }

    host.unset("NO_PROXY");
    host.set("AWS_MAX_ATTEMPTS", "1");
    host.set("AWS_ENDPOINT_URL", format!("https://{server}"));
    host.set("https_proxy", proxy.bucket.address.to_string());
    host.fails("image list");
    assert_has(&asked(), &format!("connect {server} "));
    host.set("https_proxy", "socks5://me:secret@127.0.0.1:1");
    let error = host.fails("image list");
    assert!(error.contains("cannot use https_proxy") && !error.contains("secret"), "{error}");
}

/// A stand-in for KMS, whose wrapped keys name the key that wrapped them.
#[derive(Default)]
struct Kms {
    aliases: Mutex<HashMap<&'static str, &'static str>>,
    /// The status and the error that every call gets.
    failure: Mutex<Option<(u16, &'static str)>>,
    is_slow: AtomicBool,
    calls: Mutex<Vec<String>>,
}

impl Kms {
    fn host() -> (Arc<Self>, Host) {
        let (kms, mut host) = (Arc::new(Self::default()), with_disk(Host::new()));
        kms.aliases.lock().extend([("alias/mine", "first"), ("alias/hers", "other")]);
        let shared = kms.clone();
        let address = serve(move |request| {
            shared.calls.lock().push(request.header("x-amz-target").unwrap().to_owned());
            shared.answer(&serde_json::from_slice(&request.body).unwrap())
        });
        host.set("AWS_ENDPOINT_URL_KMS", format!("http://{address}"));
        host.set("AWS_ACCESS_KEY_ID", "a");
        host.set("AWS_SECRET_ACCESS_KEY", "b");
        host.set("MVM_KEY", "kms:alias/mine");
        (kms, host)
    }

    fn answer(&self, call: &Value) -> (u16, String) {
        let error = |status, kind| (status, json!({"__type": kind, "message": "No"}).to_string());
        if let Some((status, kind)) = *self.failure.lock() {
            return error(status, kind);
        }
        if self.is_slow.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(500));
        }
        let named = call.text("KeyId");
        let key = self.aliases.lock().get(named).copied().unwrap_or(named);
        let wrapped = match call["CiphertextBlob"].as_str() {
            Some(blob) => String::from_utf8(BASE64_STANDARD.decode(blob).unwrap()).unwrap(),
            None => format!("{key} {}", self.calls.lock().len()),
        };
        if wrapped.split(' ').next() != Some(key) {
            return error(400, "IncorrectKeyException");
        }
        let reply = json!({
            "KeyId": format!("arn:aws:kms:us-east-1:1:key/{key}"),
            "Plaintext": BASE64_STANDARD.encode(noise(&wrapped, 32)),
            "CiphertextBlob": BASE64_STANDARD.encode(wrapped),
        });
        (200, reply.to_string())
    }
}

#[test]
fn an_alias_that_moves_to_a_new_key_still_opens_its_own_and_no_one_elses() {
    let (kms, host) = Kms::host();
    host.ok(IMPORT);
    host.ok("image import disk hers --raw --key kms:alias/hers");
    kms.aliases.lock().insert("alias/mine", "second");
    host.ok("shutdown --discard");
    assert_has(&host.fails("image rm hers"), "and not with kms:alias/mine");
    assert_has(&host.fails("image rm data --key kms:alias/hers"), "and not with kms:alias/hers");
    let locked = || {
        let images = host.json("image list");
        let is_locked = |it: &&Value| it["locked"] == true;
        Vec::from_iter(
            images.as_array().unwrap().iter().filter(is_locked).map(|it| it["name"].clone()),
        )
    };
    assert_eq!(locked(), ["hers"]);

    // The other tenant's manifest is changed to claim this alias.
    let path = host.path("home/store/images/hers");
    let mut forged = fs::read(&path).unwrap();
    forged.truncate(forged.len() - 32);
    let at = forged.windows(10).position(|it| it == b"alias/hers").unwrap();
    forged[at..at + 10].copy_from_slice(b"alias/mine");
    fs::write(&path, [&forged[..], blake3::hash(&forged).as_bytes()].concat()).unwrap();
    let mut report = String::new();
    host.spawn("store verify").stdout.unwrap().read_to_string(&mut report).unwrap();
    assert_has(&report, "images/hers is damaged: it fails authentication");
}

#[test]
fn kms_is_waited_for_when_it_throttles_and_asked_once_for_a_burst() {
    let (kms, mut host) = Kms::host();
    host.set("AWS_MAX_ATTEMPTS", "1");
    *kms.failure.lock() = Some((400, "ThrottlingException"));
    let mut import = host.spawn(IMPORT);
    wait_for_notice(&mut import, "ThrottlingException");
    *kms.failure.lock() = None;
    assert_succeeds(import);

    host.ok("shutdown --discard");
    host.ok("ps");
    kms.calls.lock().clear();
    kms.is_slow.store(true, Relaxed);
    [(); 8].map(|()| host.spawn("image list")).into_iter().for_each(assert_succeeds);
    assert_eq!(*kms.calls.lock(), ["TrentService.Decrypt"]);
}

#[test]
fn only_a_refusal_by_kms_is_a_403() {
    let (kms, host) = Kms::host();
    host.ok(IMPORT);
    host.ok("shutdown --discard");
    host.ok("ps");
    let variables = host.environment.iter().map(|(name, value)| (name.display(), value.display()));
    let variables = variables.map(|(name, value)| format!("&{name}={value}"));
    let variables: String = variables.filter(|pair| pair.starts_with("&AWS_")).collect();
    for (failure, status) in [
        ((400, "ThrottlingException"), "502"),
        ((500, "KMSInternalException"), "502"),
        ((400, "AccessDeniedException"), "403"),
    ] {
        *kms.failure.lock() = Some(failure);
        let mut curl = std::process::Command::new("curl");
        curl.args(["-si", "--unix-socket"]).arg(host.path("home/run/mvm.sock"));
        curl.arg("-H").arg(format!("mvm-store: key=kms:alias/mine&AWS_MAX_ATTEMPTS=1{variables}"));
        let reply = run(curl.arg("http://localhost/v1/images"));
        assert_has(&reply, failure.1);
        assert_eq!(&reply[9..12], status, "{reply}");
    }
}

#[test]
fn a_cache_server_in_cluster_mode_is_refused_by_name_and_does_not_flap() {
    needs_kvm!();
    let host = Host::on(&Bucket::new());
    let (nodes, bus) = (host.path("nodes.conf"), free_address().port().to_string());
    let flags = ["--cluster-enabled", "yes", "--cluster-port", &bus, "--cluster-config-file"];
    let node = Valkey::with(free_address(), &[&flags[..], &[nodes.to_str().unwrap()]].concat());
    let others = [(); 4].map(|()| Valkey::start());
    let addresses: Vec<_> = others.iter().chain([&node]).map(|it| it.1.to_string()).collect();
    host.configure(&format!("shared_cache = {addresses:?}"));
    host.snapshot("s", TINY);
    for _ in 0..2 {
        let refusal = format!("{} (cluster mode is not supported)", node.1);
        assert_has(&host.exits(0, "snapshot pull s"), &refusal);
        host.remove("home/cache");
    }
    let log = fs::read_to_string(host.path("home/run/service.log")).unwrap();
    assert!(log.contains("cluster mode") && !log.contains(&format!("{} is back", node.1)), "{log}");
}

mod long {
    use super::*;

    #[test]
    fn a_snapshot_outlasts_minutes_of_throttling_at_its_start_and_among_its_packs() {
        needs_kvm!();
        snapshot_is_throttled("", &["/mvm-store.json", "/packs/"], Duration::from_secs(150));
    }
}

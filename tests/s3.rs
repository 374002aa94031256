//! The store on a real MinIO.

use std::fs;
use std::net::TcpListener;

use crate::support::*;

#[test]
fn the_witness_carries_on_in_a_second_empty_home() {
    needs_kvm!();
    let bucket = Bucket::new();
    let snapshot = Host::on(&bucket).snapshot("s", STANDARD);
    let stored = snapshot.number("stored_bytes");

    let host = Host::on(&bucket);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    let fetched = host.inspect("vm").number("fetched_bytes");
    println!("answering p fetched {fetched} of {stored} bytes");
    assert!(fetched > 0 && fetched * 20 < stored);

    assert_eq!(host.ask("vm", "v"), "OK 3");
    assert!(host.inspect("vm").number("fetched_bytes") > stored * 9 / 10);
    host.ok("store verify --deep");
}

#[test]
fn a_clone_is_saved_without_loading_what_it_never_touched() {
    needs_kvm!();
    let bucket = Bucket::new();
    let stored = Host::on(&bucket).snapshot("s", SMALL).number("stored_bytes");
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    // Anything more than this from the store, to any process, would never arrive.
    proxy.hold_after(usize::try_from(stored).unwrap() / scaled(50));
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    // With `--stop`, all that the snapshot refers to would be read back and checked.
    assert!(host.json("snapshot create vm child").number("stored_bytes") * scaled(100) < stored);

    let other = Host::on(&bucket);
    other.restore("child", "vm");
    assert_eq!(other.ask("vm", "v"), "OK 3");
}

#[test]
fn the_disk_cache_spares_the_store_and_may_be_damaged_or_deleted() {
    needs_kvm!();
    let host = Host::on(&Bucket::new());
    let stored = host.snapshot("s", SMALL).number("stored_bytes");
    let fetched_by_a_new_handler = || {
        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 2");
        let fetched = host.inspect("vm").number("fetched_bytes");
        host.ok("shutdown --discard");
        fetched
    };
    assert!(fetched_by_a_new_handler() > stored * 9 / 10);
    assert!(fetched_by_a_new_handler() < stored / 10);
    let cached = files(&host.path("home/cache"));
    cached.iter().filter(|it| it.metadata().unwrap().len() > 0).for_each(|path| flip_a_bit(path));
    assert!(fetched_by_a_new_handler() > stored * 9 / 10);
    host.remove("home/cache");
    fs::write(host.path("home/cache"), "not a folder").unwrap();
    assert!(fetched_by_a_new_handler() > stored * 9 / 10);
}

#[test]
fn a_shutdown_waits_for_what_is_on_its_way_into_the_disk_cache() {
    needs_kvm!();
    let host = Host::on(&Bucket::new());
    let stored = host.snapshot("s", TINY).number("stored_bytes");
    for reads in [
        &["snapshot copy s --to local"][..],
        &["snapshot restore s --name vm", &Host::asking("vm", "v")],
    ] {
        host.make_cold();
        // No chunk is written while this is locked.
        fs::create_dir_all(host.path("home/cache/chunks")).unwrap();
        let ledger = fs::File::create(host.path("home/cache/chunks/usage")).unwrap();
        ledger.lock().unwrap();
        reads.iter().for_each(|line| drop(host.ok(line)));
        let mut shutdown = host.spawn("shutdown --discard");
        std::thread::sleep(std::time::Duration::from_secs(1));
        ledger.unlock().unwrap();
        assert!(shutdown.wait().unwrap().success());

        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 2");
        assert!(host.inspect("vm").number("fetched_bytes") < stored / 10, "{reads:?}");
    }
}

#[test]
fn a_copy_keeps_its_id_and_labels_in_both_directions() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (mut host, url) = (Host::on(&bucket), &bucket.url);
    host.unset("MVM_STORE");
    host.boot("vm", SMALL);
    let snapshot = host.json("snapshot create vm s --label app=web");
    host.ok("snapshot create vm child --stop");

    assert_eq!(host.json(&format!("snapshot copy s --to {url}"))["id"], snapshot["id"]);
    assert_has(&host.fails(&format!("snapshot copy s --to {url}")), "already exists");
    let child = host.json(&format!("snapshot copy child --to {url}"));
    assert!(child.number("stored_bytes") * scaled(100) < snapshot.number("stored_bytes"));
    host.ok(&format!("snapshot copy s --store {url} --to 'back again'"));
    assert_eq!(
        host.json("snapshot inspect s --store 'back again'"),
        host.json("snapshot inspect s")
    );
    assert_has(&host.fails("snapshot copy s --to home/store --force"), "being copied from");

    host.ok("snapshot restore s --name vm --store 'back again'");
    assert_eq!(host.ask("vm", "v"), "OK 1");
}

#[test]
fn each_command_brings_its_own_credentials() {
    needs_kvm!();
    let bucket = Bucket::new();
    let mut host = Host::on(&bucket);
    host.snapshot("s", SMALL);
    // The daemon that the good credentials started must not lend them out.
    host.set("AWS_SECRET_ACCESS_KEY", "wrong");
    for command in ["snapshot list", "snapshot restore s", "snapshot rm s", "store verify"] {
        let error = host.fails(command);
        assert_has(&error, "SignatureDoesNotMatch");
        assert_has(&error, "check the AWS credentials");
    }

    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"] {
        host.unset(name);
    }
    let (key, secret, address) = (Bucket::KEY, Bucket::SECRET, bucket.address);
    let profile = format!(
        "[profile ci]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n\
         endpoint_url = http://{address}\n"
    );
    fs::create_dir(host.path(".aws")).unwrap();
    fs::write(host.path(".aws/config"), profile).unwrap();
    host.set("AWS_PROFILE", "ci");
    let good = fs::read_to_string(host.path(".aws/config")).unwrap();
    fs::write(host.path(".aws/config"), good.replace(secret, "wrong")).unwrap();
    assert_has(&host.fails("snapshot list"), "SignatureDoesNotMatch");
    fs::write(host.path(".aws/config"), good).unwrap();
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn a_wrong_bucket_or_endpoint_is_named_and_the_vm_goes_on() {
    needs_kvm!();
    let mut host = Host::on(&Bucket::new());
    host.boot("vm", SMALL);
    for command in ["snapshot create vm s --stop", "snapshot list", "snapshot restore s"] {
        assert_has(
            &host.fails(&format!("{command} --store s3://typo/x")),
            "the bucket typo does not exist",
        );
    }
    assert_has(&host.fails("snapshot restore s"), "there is no snapshot s in s3://tests/");

    // A socket that is bound and does not listen refuses connections, and keeps its port ours.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("http://{}", closed.local_addr().unwrap());
    host.set("AWS_ENDPOINT_URL", &endpoint);
    assert_has(
        &host.fails("snapshot create vm s --stop"),
        &format!("{endpoint}: Connection refused"),
    );
    assert_eq!(host.ask("vm", "v"), "OK 1");
}

#[test]
fn without_credentials_the_metadata_service_is_not_asked() {
    let stand_in = TcpListener::bind("127.0.0.1:0").unwrap();
    stand_in.set_nonblocking(true).unwrap();
    let mut host = Host::on(&Bucket::new());
    host.unset("AWS_ACCESS_KEY_ID");
    host.unset("AWS_SECRET_ACCESS_KEY");
    host.set(
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        format!("http://{}", stand_in.local_addr().unwrap()),
    );
    assert_has(&host.fails("snapshot list"), "check the AWS credentials");
    assert!(stand_in.accept().is_err());

    host.set("AWS_EC2_METADATA_DISABLED", "false");
    let mut opted_in = host.spawn("snapshot list");
    wait_until("the stand-in is asked", || stand_in.accept().is_ok());
    drop(stand_in);
    assert!(!opted_in.wait().unwrap().success());
}

#[test]
fn of_sixteen_writers_of_one_name_one_wins() {
    needs_kvm!();
    for host in [Host::new(), Host::on(&Bucket::new())] {
        host.snapshot("s", SMALL);
        host.ok("snapshot restore s --name vm --count 16");
        let create = |n| host.spawn(&format!("--json snapshot create vm-{n} contested"));
        let racers: Vec<_> = (1..=16).map(create).collect();
        let outputs = racers.into_iter().map(|racer| racer.wait_with_output().unwrap());
        let (won, lost): (Vec<_>, Vec<_>) = outputs.partition(|output| output.status.success());
        assert_eq!(won.len(), 1);
        lost.iter().for_each(|output| {
            assert_has(&String::from_utf8_lossy(&output.stderr), "already exists")
        });
        assert_has(
            &String::from_utf8_lossy(&won[0].stdout),
            host.json("snapshot inspect contested").text("id"),
        );
        assert_eq!(host.json("store stats").number("unused_bytes"), 0);
        host.ok("store verify --deep");
    }
}

#[test]
fn a_reply_that_is_cut_off_is_fetched_again() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    proxy.cut_after(scaled(1 << 20));
    host.ok("store verify --deep");
    proxy.wait_until_reached();
}

#[test]
fn a_vm_stalls_visibly_while_the_store_is_silent_and_holds_no_other_up() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.ok("snapshot copy s --to local");
    host.make_cold();
    host.ok("snapshot restore s --name patient --fault-timeout 1h");
    host.ok("snapshot restore s --name hasty --fault-timeout 3s");
    assert_eq!([host.ask("patient", "p"), host.ask("hasty", "p")], ["OK 2"; 2]);

    proxy.hold_after(scaled(1 << 20));
    let verifying = host.spawn(&Host::asking("patient", "v"));
    assert_has(host.wait_for_state("patient", "stalled").text("stall_reason"), "waiting for page");
    host.ok("snapshot restore s --name neighbour --store local");
    assert_eq!(host.ask("neighbour", "v"), "OK 2");
    host.ok("snapshot create neighbour child --store local");

    let error = host.fails(&Host::asking("hasty", "v"));
    assert_has(&error, "the store has not answered, for 3 s");
    assert_eq!(host.inspect("hasty")["state"], "failed");

    proxy.release();
    assert_eq!(verifying.wait_with_output().unwrap().stdout, b"OK 3\n");
    assert_eq!(host.inspect("patient")["state"], "running");
}

#[test]
fn a_vm_that_waits_for_a_page_can_be_saved() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.restore("s", "vm");
    proxy.hold_after(scaled(2 << 20));
    host.ok("console vm --send w");
    proxy.wait_until_reached();
    // Older kernels cannot interrupt a vCPU in a fault, so the page may have to come first.
    let create = host.spawn("snapshot create vm child --stop --store local");
    let vmm = mvm_vmm::Vmm::new(host.path("home/run/vms/vm/control.sock"));
    wait_until("the capture has begun", || {
        vmm.status().unwrap().activity == mvm_vmm::Activity::Frozen
    });
    proxy.release();
    assert!(create.wait_with_output().unwrap().status.success());

    host.ok("snapshot restore child --name vm --store local");
    host.ok("console vm --send v --expect '^(OK 3|BAD.*)$' --timeout 4m");
    assert!(!host.ok("logs vm").contains("BAD"));
}

//! Volumes. `long` has the tests with databases and with two hosts.

use std::fs;

use crate::support::*;

/// The witness stands in for a kernel that never starts the agent.
#[test]
fn a_volume_has_one_writer_among_hosts_and_mistakes_change_nothing() {
    needs_kvm!();
    let bucket = Bucket::new();
    let [host, other] = [(); 2].map(|()| Host::on(&bucket));
    host.ok(&format!("image import '{}' busybox", busybox_image()));
    assert_eq!(host.ok("volume create data --size 64M"), "data\n");
    let volume = other.json("volume inspect data");
    assert_eq!((volume.number("size_bytes"), volume["holder"].is_null()), (64 << 20, true));
    assert_has(&other.fails("volume create data"), "a volume named data already exists");
    assert_has(&host.fails("volume create tiny --size 15M"), "16 MiB to 256 GiB");
    assert_has(&host.fails("volume rm absent"), "there is no volume absent");

    let run = |arguments: &str| {
        format!("run -d busybox --kernel '{}' --cmdline witness.heap=1 {arguments}", witness())
    };
    fs::write(host.path("file"), "").unwrap();
    for (arguments, cause) in [
        ("-v data:/a -v absent:/b", "there is no volume absent"),
        ("-v data:/a -v data:/b", "the volume data is given twice"),
        ("-v data:/a -v other:/a/", "cannot both be mounted"),
        ("-v data:/", "give an absolute path other than /"),
        ("-v ./file:/a:ro", "file: it is no folder"),
        ("-v ./absent:/a:ro", "No such file"),
    ] {
        assert_has(&host.fails(&run(arguments)), cause);
    }
    assert_has(&host.exits(2, &run("-v ./site:/a")), "add :ro");
    assert_eq!(host.json("volume inspect data"), volume);

    let mut writer = host.spawn(&run("--name first -v data:/a --ready-timeout 1h"));
    wait_until("it is booting", || host.names("ps") == ["first"]);
    for (host, command) in [
        (&host, run("-v data:/a")),
        (&other, run("-v data:/a")),
        (&other, "volume rm data".to_owned()),
        (&host, "volume unlock data".to_owned()),
    ] {
        assert_has(&host.fails(&command), "the volume data is in use by the VM first on ");
    }
    // The claim outlasts its daemon, until the next one has seen that the VM is gone.
    signal(host.daemon_pid(), SIGKILL);
    writer.wait().unwrap();
    assert_has(other.json("volume list")[0].text("holder"), "the VM first");
    host.ok("ps");
    wait_until("it is released", || other.json("volume inspect data")["holder"].is_null());

    other.ok("image rm busybox");
    other.ok("store gc --grace 0");
    assert_eq!(other.json("store verify --deep").number("volumes"), 1);
    assert_eq!(other.ok("volume rm data"), "data\n");
    assert!(host.names("volume list").is_empty());
}

#[test]
fn a_volume_keeps_synced_writes_and_a_clone_gets_a_copy() {
    with_linux(|| {
        let host = Host::with_booted();
        host.ok("volume create data --size 64M");
        fs::create_dir(host.path("site")).unwrap();
        fs::write(host.path("site/page"), "from the host").unwrap();
        // A folder is copied as it is, even if it looks like an image or is empty.
        fs::write(host.path("site/oci-layout"), "").unwrap();
        fs::create_dir(host.path("empty")).unwrap();
        host.run_image("busybox --name vm -v data:/www -v ./site:/srv:ro -v ./empty:/tree:ro");
        // A new volume starts out with the image's files.
        assert_eq!(
            host.sh("vm", "ls /www; ls -A /tree; cat /srv/page; ! touch /srv/x"),
            "index.html\nfrom the host"
        );

        assert_eq!(host.names("image list"), ["busybox"]);
        fs::remove_dir_all(host.path("site")).unwrap();

        host.sh("vm", "echo 1 > /www/log; sync");
        host.ok("snapshot create vm s");
        host.ok(&format!("fork vm --name child {}", Host::timeout_flags()));
        assert_eq!(host.sh("child", "echo fork >> /www/log; sync; cat /www/log"), "1\nfork");
        assert_eq!(host.inspect("child")["volumes"].as_array().unwrap().len(), 0);
        host.ok("stop child");
        assert_has(
            &host.fails("snapshot restore s --replace vm"),
            "whose writes a rollback would undo",
        );

        host.sh("vm", "echo 2 >> /www/log");
        let created = host.json("volume inspect data");
        host.ok("sleep vm");
        let saved = host.json("volume inspect data");
        assert_has(saved.text("holder"), "the VM vm");
        assert_ne!(saved["saved"], created["saved"]);
        host.sh("vm", "echo 3 >> /www/log; echo root > /file; sync");
        signal(host.inspect("vm").number("pid"), SIGKILL);
        assert!(host.json("volume inspect data")["holder"].is_null());
        assert_has(&host.fails("volume rm data"), "in use by the VM vm");
        host.ok("start vm");
        assert_eq!(host.sh("vm", "cat /www/log /file /srv/page"), "1\n2\n3\nroot\nfrom the host");

        let (store, away) = (host.path("home/store"), host.path("away"));
        host.sh("vm", "echo 4 >> /www/log; sync");
        fs::rename(&store, &away).unwrap();
        assert_has(&host.fails("shutdown --discard"), "the volume data is not saved yet");
        fs::rename(&away, &store).unwrap();
        assert_ne!(host.json("volume inspect data")["saved"], saved["saved"]);
    });
}

//! What the command line refuses, and what its errors advise.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::process::Command;

use crate::support::*;

/// A command that runs its arguments in new namespaces of the kind that `flag` names, as root there.
fn unshare(host: &Host, flag: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user")).arg(flag);
    command.env_clear().envs(host.environment.clone()).current_dir(host.path(""));
    command
}

#[test]
fn a_name_that_is_a_path_and_an_image_is_refused_with_both_spellings() {
    let host = Host::new();
    // The daemon has no network, so no mistake here can reach a registry.
    run(unshare(&host, "--net").args([MVM, "ps"]));
    for folder in ["redis", "team/app", "Root", "docker.io/library/full:1"] {
        fs::create_dir_all(host.path(folder)).unwrap();
        fs::write(host.path(folder).join("secret"), folder).unwrap();
    }
    // The kernel is opened after the sources are imported, so this error says that they were.
    let (imported, start) = ("cannot use the kernel", "run -d --kernel absent");
    let error = |arguments: &str| host.fails(&format!("{start} {arguments}"));
    for (text, spellings) in [
        ("redis", "./redis for the path, or docker.io/library/redis:latest for"),
        ("team/app", "./team/app for the path, or docker.io/team/app:latest for"),
        ("docker.io/library/full:1", "or run `mvm image pull docker.io/library/full:1`"),
    ] {
        assert_has(&error(text), spellings);
    }
    assert_eq!(host.names("image list"), [""; 0]);
    assert_has(&error("docker.io/library/redis:latest"), "cannot fetch");

    run(Command::new("tar").args(["-cf", "app.tar", "Root"]).current_dir(host.path("")));
    for text in ["./redis", "redis/", "Root", "app.tar"] {
        assert_has(&error(text), imported);
    }

    // A name in the store is ambiguous too, unless the image came from that very path.
    let id = host.json("image import Root redis").text("id")[..12].to_owned();
    assert_has(&error("redis"), &format!("./redis for the path, or {id} for the image"));
    assert_has(&error(&id), imported);
    host.ok("image import Root Root");
    assert_has(&error("Root"), imported);

    fs::write(host.path("data"), "private").unwrap();
    let id = host.json("image import --raw app.tar data").text("id")[..12].to_owned();
    let before = host.names("image list");
    assert_has(&error("--disk data"), &format!("./data for the path, or {id} for the image"));
    assert_has(&error(&format!("--disk {id}")), imported);
    assert_eq!(host.names("image list"), before);
    assert_has(&error("--disk ./data"), imported);
}

#[test]
fn a_disk_that_asks_for_writes_to_its_file_is_refused() {
    let host = Host::new();
    for disk in ["f:/d:rw", "f::RW"] {
        let error = host.exits(2, &format!("run -d --kernel absent --disk {disk}"));
        assert_has(&error, "the source never changes");
    }
}

#[test]
fn health_fails_while_kvm_is_gone() {
    needs_kvm!();
    let host = Host::new();
    // The mounts are private to this script and the daemon that it starts.
    let script = r#"
        mvm=$0
        health() { "$mvm" --json health | jq -r '.problems | index("kvm") == null'; }
        "$mvm" ps >/dev/null
        health
        mount --bind /dev/null /dev/kvm; health; umount /dev/kvm
        health
        mount -t tmpfs none /dev; health; umount /dev
        health"#;
    let has_kvm = run(unshare(&host, "--mount").args(["sh", "-ec", script, MVM]));
    assert_eq!(has_kvm, "true\nfalse\ntrue\nfalse\ntrue\n");
}

#[test]
fn health_fails_without_the_vmms_program() {
    needs_kvm!();
    let mut host = Host::new();
    host.install();
    host.ok("ps");
    host.ok("health");
    fs::remove_file(host.path("mvm-vmm")).unwrap();
    assert_has(&host.fails("health"), "mvm-vmm is missing");
}

#[test]
fn a_command_whose_daemon_ends_says_that_it_may_have_taken_effect() {
    let host = Host::new();
    fs::create_dir_all(host.path("home/run")).unwrap();
    let socket = host.path("home/run/mvm.sock");
    let daemon = UnixListener::bind(&socket).unwrap();
    let command = host.spawn("fork vm");
    BufReader::new(daemon.accept().unwrap().0).read_line(&mut String::new()).unwrap();
    drop(daemon);
    let output = command.wait_with_output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stderr), "may have taken effect");
}

#[test]
fn a_vm_that_could_never_fit_is_not_told_to_stop_others() {
    needs_kvm!();
    let host = Host::new();
    host.configure("host_memory = 64\noversubscription = 1");
    let error = host.fails(&format!("run -d --kernel '{}' --memory 128", witness()));
    assert_has(&error, "; ask for less");
}

#[test]
fn of_racing_key_generations_one_wins_and_none_is_told_to_force() {
    let host = Host::new();
    for file in 0..8 {
        let racers: Vec<_> = (0..8).map(|_| host.spawn(&format!("key generate {file}"))).collect();
        let outputs = racers.into_iter().map(|racer| racer.wait_with_output().unwrap());
        let losers: Vec<_> = outputs.filter(|output| !output.status.success()).collect();
        assert_eq!(losers.len(), 7);
        for output in losers {
            assert_has(&String::from_utf8_lossy(&output.stderr), "may be a key that is in use");
        }
    }
}

#[test]
fn the_daemon_refuses_a_key_variable_that_its_calls_would_not_use() {
    let mut host = Host::new();
    host.ok("key generate key");
    host.set("MVM_KEY", "key");
    // Without the refusal, the missing token file ends the command.
    let serve = "serve --listen 0 --token-file absent";
    assert_has(&host.fails(serve), "would not be encrypted");
    host.configure("key = '../key'");
    assert_has(&host.fails(serve), "cannot read absent");
}

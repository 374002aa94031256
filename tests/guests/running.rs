//! `run`, `wait`, `--ttl` and `image`.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use mvm_vmm::{Backing, Links, LoadRequest, Source};
use mvm_wire::Fd;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::support::*;

fn line(arguments: &str) -> String {
    format!("run --memory 256 {} {arguments}", Host::timeout_flags())
}

/// The witness stands in for a kernel that never starts the agent.
#[test]
fn mistakes_are_refused_before_a_guest_boots() {
    needs_kvm!();
    let host = Host::for_images();
    fs::write(host.path("raw"), [1; 5000]).unwrap();
    host.ok("image import --raw raw raw");
    host.ok(&format!("image import '{}' busybox", busybox_image()));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    let run = |arguments: &str| {
        format!("run -d --kernel '{}' --cmdline witness.heap=1 {arguments}", witness())
    };
    for (arguments, cause) in [
        ("./absent", "No such file"),
        ("raw", "is a raw disk"),
        (
            &format!("busybox -p {}:80", taken.port()),
            &format!("cannot listen on {taken}: Address already in use")[..],
        ),
        ("busybox --disk-size 15", "between 16 MiB and 256 GiB"),
        ("busybox --disk-size 257G", "between 16 MiB and 256 GiB"),
        ("busybox --disk absent:/data", "No such file"),
        ("busybox --disk raw:data", "give an absolute path"),
        (&format!("busybox {}", "--disk raw ".repeat(12)), "at most 11 disks"),
        ("busybox --tap absent0", "there is none of that name"),
        ("busybox --net none --allow 10.0.0.0/8", "--allow needs outbound access"),
        ("busybox --metadata absent", "cannot read the metadata"),
        ("--ready-cmd true", "need an image"),
    ] {
        assert_has(&host.fails(&run(arguments)), cause);
    }
    for arguments in [
        "busybox -p 80",
        "busybox --net in",
        "busybox --allow 10.0.0",
        "busybox -e =x",
        "busybox --ready-port 1 --ready-cmd x",
    ] {
        host.exits(2, &run(arguments));
    }
    assert_has(&host.exits(2, &run("busybox sh")), "put -- before the command");
    let error = host.exits(1, &run("busybox --ready-timeout 3s"));
    assert_has(&error, "its agent did not answer in 3s\n  | READY");
    assert_eq!(host.names("ps"), [""; 0]);

    host.boot("vm", SMALL);
    assert_has(&host.fails("exec vm true"), "has no agent");
    assert_has(
        &host.fails("image import raw busybox --raw"),
        "an image named busybox already exists",
    );
    assert_has(&host.fails("image rm absent"), "no image absent");
    host.ok("image rm raw");
    assert!(host.names("image list").iter().all(|name| name != "raw"));
    host.ok("store verify --deep");
}

#[test]
fn a_start_that_its_caller_or_the_daemon_abandons_leaves_no_running_vm() {
    needs_kvm!();
    let host = Host::for_images();
    let start = || {
        let child = host.spawn(&line(&format!(
            "-d --name vm --kernel '{}' '{}'",
            witness(),
            busybox_image()
        )));
        wait_until("the VM is listed", || host.names("ps") == ["vm"]);
        child
    };
    let mut caller = start();
    assert_has(&host.fails("exec vm true"), "is still booting");
    caller.kill().and_then(|()| caller.wait()).unwrap();
    wait_until("the VM is gone", || host.names("ps").is_empty());

    let mut caller = start();
    signal(host.daemon_pid(), SIGKILL);
    assert!(!caller.wait().unwrap().success());
    assert_eq!(host.inspect("vm")["exit_reason"], "the daemon ended while it was starting");
}

#[test]
fn a_vm_is_removed_when_its_time_to_live_is_over() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let pids = ["renewed", "freed", "adopted"]
        .map(|name| host.json(&format!("snapshot restore s --name {name} --ttl 1h")).number("pid"));
    host.ok("update freed --ttl none");
    assert!(
        host.inspect("freed")["expires"].is_null()
            && host.inspect("renewed")["expires"].is_string()
    );
    host.ok("update renewed --ttl 100ms");
    wait_until("it is gone", || !is_alive(pids[0]));

    host.ok("update adopted --ttl 2s");
    signal(host.daemon_pid(), SIGKILL);
    host.ok("snapshot restore s --name brief --ttl 1s");
    wait_until("they are gone", || host.names("ps") == ["freed"]);
    assert!(is_alive(pids[1]) && !is_alive(pids[2]));
}

/// Each file's kind, mode, owner, links, time, target and content, and which share an inode.
const DESCRIBE: &str = r#"
    find . | sort | xargs stat -c '%n %F %a %u:%g %t,%T %Y %N'
    find . -type f | sort | xargs stat -c '%n %s %h'
    find . -type f | sort | xargs sha256sum
    find . -type f | sort | xargs stat -c '%i %n' | awk '{ if (!($1 in first)) first[$1] = $2; print $2, first[$1] }'"#;

mod long {
    use super::*;

    #[test]
    fn a_foreground_run_is_the_images_command() {
        with_linux(|| {
            let host = Host::for_images();
            let script = "head -n 1; echo $FROM_ENTRYPOINT $FROM_IMAGE $A $(id -u) $PWD; echo err >&2; exit 5";
            let mut command = host.command(&line(&format!(
                "'{}' -e A=1 -u app -w new -- sh -c '{script}'",
                busybox_image()
            )));
            let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
            // It stays open, which must not keep the VM from ending.
            let mut input = child.stdin.take().unwrap();
            writeln!(input, "typed").unwrap();
            let output = child.wait_with_output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), "typed\nyes a b 1 1000 /www/new\n");
            assert_eq!((output.status.code(), &output.stderr[..]), (Some(5), &b"err\n"[..]));
            assert_eq!(host.names("ps"), [""; 0]);
        });
    }

    #[test]
    fn a_detached_command_logs_its_streams_apart_and_its_status_is_kept() {
        with_linux(|| {
            let host = Host::with_booted();
            let script = "echo one; sleep 1; touch /up; until test -e /quit; do sleep 0.2; done; echo two >&2; exit 9";
            host.run_image(&format!(
                "busybox --name vm --ready-cmd 'test -e /up' -- sh -c '{script}'"
            ));
            let waiting = host.spawn("wait vm");
            host.sh("vm", "test -e /up");
            let error = host.fails("exec vm -- sh -c 'touch /quit; sleep 1000'");
            assert_has(&error, "the VM vm has ended: its command exited with status 9");
            assert_eq!(waiting.wait_with_output().unwrap().stdout, b"9\n");
            let vm = host.json("wait vm");
            assert_eq!((vm.text("state"), vm.number("exit_code")), ("exited", 9));
            let logs = host.output("logs vm");
            assert!(logs.stdout == b"one\n" && logs.stderr.ends_with(b"two\n"), "{logs:?}");
            assert_has(&host.fails("exec vm true"), "its command exited with status 9");
        });
    }

    #[test]
    fn a_guest_that_cannot_start_is_explained_and_removed() {
        with_linux(|| {
            let host = Host::with_booted();
            assert_has(
                &host.fails(&line("-d busybox --entrypoint absent")),
                "cannot run \"absent\": No such file",
            );
            let error = host
                .exits(1, &line("-d busybox --ready-port 81 -- sh -c 'echo last words; exit 3'"));
            assert_has(&error, "did not get ready: its command exited with status 3");
            assert_has(&error, "\n  | last words");
            assert_eq!(host.names("ps"), [""; 0]);
            assert_eq!(files(&host.path("home/run/vms")).len(), 0);
        });
    }

    #[test]
    fn the_tree_in_the_guest_is_what_umoci_unpacks_and_a_commit_keeps_changes_to_it() {
        in_lab(|| {
            let host = Host::with_booted();
            host.clone_of("booted --name vm");
            run(Command::new("umoci")
                .args(["unpack", "--image", &format!("{}:v1", busybox_image())])
                .arg(host.path("bundle")));
            for folder in ["tree", "bin", "www"] {
                let script = format!("cd /{folder}; {DESCRIBE}");
                let expected = run(Command::new("chroot")
                    .arg(host.path("bundle/rootfs"))
                    .args(["/bin/sh", "-ec", &script]));
                assert_eq!(host.sh("vm", &script), expected.trim_end());
            }
            assert_eq!(
                host.sh("vm", "cd /tree; find . -type f | sort | xargs"),
                "./first ./opaque/new ./second ./third"
            );

            host.sh("vm", "cd /tree; echo more >> second; mv opaque moved; rm first; ln third fourth; echo x > $(printf %0200d 0); chown 70000 pipe");
            let script = format!("cd /tree; {DESCRIBE}");
            let changed = host.sh("vm", &script);
            assert_has(&changed, "./third 11 3");
            assert!(host.json("image commit vm changed").number("stored_bytes") < 1 << 20);
            let export = |script: &str| {
                let export = serde_json::json!({"command": ["sh", "-c", script], "config": {"Cmd": ["a"]}, "source": "s"});
                let body = serde_json::json!({"name": "part", "export": export});
                host.http("POST", "/v1/vms/vm/commit", &body.to_string()).1
            };
            assert_has(&export("tar -c /www; exit 3").to_string(), "has exited with 3");
            assert_eq!(export("tar -c /www")["config"]["cmd"][0], "a");
            host.ok("stop vm");
            host.ok("image tag changed second");
            assert_has(&host.fails("image tag busybox second"), "--force");
            host.ok("image rm changed");
            host.ok("image tag second changed");
            // A commit holds none of the mount points, and keeps the image's settings.
            host.run_image("changed --name vm --ready-port 80 --disk changed:/mnt:ro");
            assert_eq!(host.sh("vm", &script), changed);
            assert_eq!(
                host.sh("vm", "cd /mnt; echo * etc/*"),
                "bin blob etc tmp tree www etc/mvm etc/passwd"
            );
        });
    }
}

/// Restoring Linux's vCPUs writes to its kvmclock page, so the VMM waits for a page handler.
#[test]
fn a_vmm_that_waits_for_its_first_page_ends_with_its_starter() {
    in_lab(|| {
        let host = Host::with_booted();
        let state = saved_state(&host, "booted");
        let (setup, pid, process) = spawn_vmm(&host.path("vmm.sock"), &state);
        let base = fs::File::from(memfd_create("base", MFdFlags::MFD_CLOEXEC).unwrap());
        base.set_len(state.config.memory_bytes()).unwrap();
        let memory = Backing::stored(Fd::new(base), Vec::new());
        let source = Source::Restore { state: state.encode(), memory };
        let (disks, drives, fault_timeout) = Default::default();
        setup.load(&LoadRequest { source, disks, drives, fault_timeout, log: None }).unwrap();
        setup.start(Links::default(), false).and_then(|()| setup.detach()).unwrap();
        wait_until("it waits for a page", || {
            fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap().contains("userfault")
        });
        drop(setup);
        assert!(process.wait(TIMEOUT) && process.reap().is_some());
    });
}

//! The command line and the API, as scripts see them.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

fn foreground() -> String {
    format!("run --name vm --kernel '{}' --cmdline witness.heap=1", witness())
}

#[track_caller]
fn assert_fields(value: &Value, fields: &str) {
    fields
        .split(' ')
        .for_each(|field| assert!(value.get(field).is_some(), "no {field} in {value}"));
}

#[test]
fn json_has_the_fields_that_scripts_rely_on() {
    needs_kvm!();
    let host = Host::new();
    assert_fields(&host.boot("vm", SMALL), "name state pid ports");
    let snapshot = host.json("snapshot create vm s");
    assert_fields(&snapshot, "name id pause_ms total_ms memory_bytes stored_bytes");
    assert!(snapshot["pause_ms"].as_f64() <= snapshot["total_ms"].as_f64());
    assert_fields(&host.json("snapshot list")[0], "name id created parent labels");
    assert_fields(&host.restore("s", "clone"), "name pid ports restore_ms");
    assert_fields(
        &host.inspect("clone"),
        "snapshot_id handler_pid faults fetched_bytes store_requests",
    );
    assert_eq!(host.names("snapshot restore s --count 1 --name n"), ["n-1"]);
    assert_eq!(
        host.json("console vm --send p --expect OK"),
        json!({"name": "vm", "output": "OK 1\n"})
    );
    assert_eq!(host.json("logs vm")["output"], "READY\nOK 1\n");
    assert_eq!(host.json("pause vm")["state"], "paused");
    assert_eq!(host.names("stop vm clone"), ["vm", "clone"]);
    assert_eq!(host.json("store verify")["problems"], json!([]));
    assert_eq!(host.json("doctor")["ok"], true);
}

#[test]
fn a_vm_that_ends_stays_listed_with_its_logs_until_it_is_stopped() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let follower = host.spawn("logs -f vm");
    host.ok("console vm --send pq");
    assert_eq!(follower.wait_with_output().unwrap().stdout, b"READY\nOK 1\n");
    let vm = host.wait_for_state("vm", "exited");
    assert_eq!((vm.number("exit_code"), vm.text("exit_reason")), (0, "the guest reset"));
    assert_has(&host.fails("snapshot create vm s"), "has ended: the guest reset");
    assert_has(&host.fails("pause vm"), "has ended: the guest reset");
    assert_eq!(host.ok("logs vm"), "READY\nOK 1\n");

    host.exits(1, "stop nobody vm");
    host.boot("vm", SMALL);
    assert_eq!(host.ok("logs vm"), "READY\n");
}

#[test]
fn a_paused_vm_keeps_its_input_until_it_is_resumed() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    host.ok("pause vm");
    host.ok("pause vm");
    host.ok("console vm --send p");
    assert_has(&host.fails("console vm --expect OK --timeout 300ms"), "the VM vm is paused");
    host.ok("resume vm");
    wait_until("it answers", || host.ok("logs vm") == "READY\nOK 1\n");
}

#[test]
fn a_foreground_run_passes_its_streams_on_and_leaves_no_vm() {
    needs_kvm!();
    let host = Host::new();
    let mut run = host.command(&foreground()).stdin(Stdio::piped()).spawn().unwrap();
    // More than the console's queue holds.
    run.stdin.take().unwrap().write_all(format!("p{}vq", " ".repeat(100_000)).as_bytes()).unwrap();
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"READY\nOK 1\nOK 2\n"[..]));
    assert_eq!(host.names("ps"), [""; 0]);

    for (target, status) in [(Signal::SIGINT, 130), (SIGKILL, 1)] {
        let mut run = host.spawn(&foreground());
        run.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
        signal(
            if target == SIGKILL { host.inspect("vm").number("pid") } else { run.id().into() },
            target,
        );
        assert_eq!(run.wait().unwrap().code(), Some(status));
        assert_eq!(host.names("ps"), [""; 0]);
    }
}

#[test]
fn a_foreground_run_leaves_the_vm_that_replaces_its_own() {
    needs_kvm!();
    let host = Host::new();
    let mut run = host.spawn(&foreground());
    run.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    host.ok("snapshot create vm s");
    host.ok("snapshot restore s --replace vm");
    let output = run.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&output.stderr), "was replaced");
    assert_eq!(host.ask("vm", "v"), "OK 1");
}

#[test]
fn a_foreground_run_outlives_the_daemon() {
    needs_kvm!();
    let host = Host::new();
    let mut run = host.spawn(&foreground());
    run.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    signal(host.daemon_pid(), SIGKILL);
    host.ok("console vm --send vq");
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"OK 1\n"[..]));
}

#[test]
fn a_closed_pipe_is_no_error() {
    needs_kvm!();
    let host = Host::new();
    host.boot("other", SMALL);
    for line in ["ps", "--json ps", "logs -f other", "doctor", "--help", &foreground()] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = host.command(line).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
    assert_eq!(host.names("ps"), ["other"]);
    for line in ["console other --send p --expect NEVER --timeout 1s", "stop nobody other"] {
        let (_, writer) = io::pipe().unwrap();
        assert_eq!(
            host.command(line).stdout(writer).output().unwrap().status.code(),
            Some(1),
            "{line}"
        );
    }
}

#[test]
fn labels_stay_text_and_filter_the_list() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let odd = "a=b, \"c\" $(x) é\n\u{1b}[2J";
    host.ok(&format!("snapshot create vm one --label app=web --label 'note={odd}'"));
    host.ok("snapshot create vm two --label app=db");
    assert_eq!(host.json("snapshot inspect one")["labels"], json!({"app": "web", "note": odd}));
    assert_eq!(host.names("snapshot list"), ["one", "two"]);
    assert_eq!(host.names("snapshot list --filter app=db"), ["two"]);
    assert_eq!(host.names("snapshot list --filter app=db --filter note=x"), [""; 0]);
    let table = host.ok("snapshot list");
    assert!(table.lines().count() == 3 && !table.contains('\u{1b}'), "{table}");
}

#[test]
fn a_flag_overrides_the_environment_which_overrides_the_file() {
    let mut host = Host::new();
    let store = |host: &Host, flags: &str| {
        host.json(&format!("store stats {flags}")).text("store").to_owned()
    };
    assert_eq!(store(&host, ""), host.path("home/store").to_str().unwrap());
    fs::write(host.path("home/config.toml"), "\u{feff}store = 'from file'\r\n").unwrap();
    assert_eq!(store(&host, ""), host.path("home/from file").to_str().unwrap());
    host.set("MVM_STORE", "from-env é&=%41");
    assert_eq!(store(&host, ""), host.path("from-env é&=%41").to_str().unwrap());
    assert_eq!(store(&host, "--store from-flag"), host.path("from-flag").to_str().unwrap());

    host.set("MVM_STORE", "");
    fs::write(host.path("home/config.toml"), "stor = 'typo'").unwrap();
    assert_has(&host.fails("snapshot list"), "config.toml: line 1: unknown field `stor`");
    host.ok("ps");
}

#[test]
fn without_mvm_home_the_xdg_folders_serve_however_long_their_paths() {
    needs_kvm!();
    let mut host = Host::new();
    host.unset("MVM_HOME");
    let state = host.path(&"long/".repeat(40));
    host.set("XDG_STATE_HOME", &state);
    host.snapshot("s", SMALL);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    assert!(
        state.join("mvm/run/mvm.sock").exists()
            && host.path(".local/share/mvm/store/names/s").exists()
    );
}

#[test]
fn many_commands_at_once_start_one_daemon_that_only_its_owner_can_reach() {
    let host = Host::new();
    let commands: Vec<_> = (0..12).map(|_| host.spawn("--json ps")).collect();
    for command in commands {
        assert_eq!(command.wait_with_output().unwrap().stdout, b"[]\n");
    }
    wait_until("a daemon and a handler are left", || {
        processes_logging_under(&host.path("home")).len() == 2
    });
    let served = Served::start(&host, "");
    assert_eq!(served.call("GET /v1/service", "").json()["on_demand"], false);
    assert_has(&host.fails("serve"), "already running");
    let mode = |path| host.path(path).metadata().unwrap().mode() & 0o777;
    assert_eq!([mode("home/run"), mode("home/run/mvm.sock")], [0o700, 0o600]);
}

#[test]
fn shutdown_ends_every_process_unless_the_vms_are_kept() {
    needs_kvm!();
    let host = Host::new();
    host.ok("shutdown --discard");
    assert!(!host.path("home").exists());
    host.snapshot("s", SMALL);
    host.restore("s", "vm");
    let daemon = host.daemon_pid();
    host.ok("shutdown --keep-vms");
    assert!(!is_alive(daemon));

    let mut foreground = host.spawn("serve");
    wait_until("it listens", || mvm_wire::connect(&host.path("home/run/mvm.sock")).is_ok());
    assert_eq!(host.ask("vm", "v"), "OK 2");
    signal(foreground.id().into(), Signal::SIGTERM);
    assert!(foreground.wait().unwrap().success());
    assert_eq!(processes_logging_under(&host.path("home")).len(), 2);

    host.ok("shutdown --discard");
    assert_eq!(processes_logging_under(&host.path("home")).len(), 0);
    assert_eq!(host.names("ps"), [""; 0]);
}

#[test]
fn the_api_serves_plain_http_clients() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let (status, snapshot) = host.http("POST", "/v1/snapshots", r#"{"vm": "vm", "name": "s"}"#);
    assert_eq!((status, snapshot.text("name")), (200, "s"));
    let (status, clones) = host.http("POST", "/v1/snapshots/s/restore", "");
    assert_eq!((status, host.ask(clones[0].text("name"), "v")), (200, "OK 1".to_owned()));
    for (method, path, body, expected) in [
        ("POST", "/v1/snapshots", r#"{"vm": "vm", "name": "s"}"#, (409, "name_taken")),
        ("POST", "/v1/snapshots", r#"{"vm": "vm", "name": "t", "stpo": true}"#, (400, "invalid")),
        ("POST", "/v1/vms", "{", (400, "invalid")),
        ("GET", "/v1/vms/nobody", "", (404, "not_found")),
        ("GET", "/v2/vms", "", (404, "not_found")),
    ] {
        let (status, reply) = host.http(method, path, body);
        assert_eq!((status, reply["error"].text("code")), expected, "{method} {path}");
    }
}

#[test]
fn long_work_shows_a_progress_bar_only_on_a_terminal() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let mut host = Host::on(&proxy.bucket);
    host.set("TERM", "xterm");
    let terminal = nix::pty::openpty(None, None).unwrap();
    proxy.hold_after(scaled(1 << 20));
    let piped = host.spawn("store verify --deep");
    let mut shown = host.command("store verify --deep").stderr(terminal.slave).spawn().unwrap();
    let (mut screen, mut terminal) = (Vec::new(), fs::File::from(terminal.master));
    wait_until("a bar is drawn", || {
        let mut buffer = [0; 4096];
        let len = terminal.read(&mut buffer).unwrap();
        screen.extend(&buffer[..len]);
        String::from_utf8_lossy(&screen).contains("Verifying")
    });
    proxy.release();
    let _until_it_closes = io::copy(&mut terminal, &mut io::sink());
    assert!(shown.wait().unwrap().success());
    assert_eq!(piped.wait_with_output().unwrap().stderr, b"");
}

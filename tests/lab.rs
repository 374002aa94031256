//! `mvm lab` and `mvm demo`. Most of these boot a lab of their own.

use std::env;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use crate::support::*;

fn host() -> Host {
    let mut host = Host::new();
    host.set("MVM_LINUX", &linux().root);
    host
}

#[test]
fn a_command_runs_as_if_here_and_writes_only_to_shared_folders() {
    let mut host = host();
    host.set("GREETING", "two  words");
    fs::create_dir(host.path("out, put")).unwrap();
    fs::write(host.path("mine"), "before\n").unwrap();
    let script = r#"
        test -c /dev/kvm && echo "$GREETING" "$0"
        cat mine; echo after > mine; echo kept > "out, put/file"
        cat; echo complaint > /dev/stderr
        sleep 1000 &
        exit 42"#;
    let mut command =
        host.command(&format!("lab --share 'out, put' -- sh -c '{script}' '$(x); *'"));
    let mut lab = command.stdin(Stdio::piped()).spawn().unwrap();
    let input: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    let (mut stdin, sent) = (lab.stdin.take().unwrap(), input.clone());
    std::thread::spawn(move || stdin.write_all(&sent));
    let output = lab.wait_with_output().unwrap();

    assert_eq!((output.status.code(), &output.stderr[..]), (Some(42), &b"complaint\n"[..]));
    assert!(output.stdout == [b"two  words $(x); *\nbefore\n", &input[..]].concat());
    assert_eq!(fs::read_to_string(host.path("mine")).unwrap(), "before\n");
    assert_eq!(fs::read_to_string(host.path("out, put/file")).unwrap(), "kept\n");
    assert_eq!(files(&host.path("")).len(), 2);
}

#[test]
fn only_a_forwarded_port_leads_outside() {
    let [open, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, other_port] = [&open, &other].map(|it| it.local_addr().unwrap().port());
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed_port = closed.local_addr().unwrap().port();
    // It answers only when all has been said.
    std::thread::spawn(move || {
        let (mut socket, mut heard) = (open.accept().unwrap().0, Vec::new());
        socket.read_to_end(&mut heard).unwrap();
        socket.write_all(&heard)
    });
    let (host, bytes) = (host(), noise("forwarded", 3 << 20));
    fs::write(host.path("bytes"), &bytes).unwrap();
    let output = host.output(&format!(
        "lab --forward {port} --forward {port} --forward {closed_port} -- sh -c 'nc=\"busybox nc 127.0.0.1\"; \
         $nc {closed_port} </dev/null; $nc {port} <bytes; $nc {other_port} </dev/null'"
    ));
    assert!(output.stdout == bytes);
    assert_has(&String::from_utf8_lossy(&output.stderr), "Connection refused");
    host.exits(2, "lab --forward 0");
}

/// Counting instructions disturbs QEMU's CPU thread at every timer, which a busy host does rarely.
#[test]
fn a_guest_takes_each_interrupt_once() {
    let mut host = host();
    let (path, wrapper) = (env::var("PATH").unwrap(), host.path("qemu-system-x86_64"));
    let script = r#"PATH=${PATH#*:} exec qemu-system-x86_64 "$@" -icount shift=3"#;
    fs::write(&wrapper, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&wrapper, Permissions::from_mode(0o755)).unwrap();
    host.set("PATH", format!("{}:{path}", host.path("").display()));
    let counts = host.ok(&format!("lab -- {} 8000", interrupts()));
    assert_eq!(counts.trim(), "8000");
}

/// Without that, an interrupt that QEMU has overlooked stops the lab for good.
#[test]
fn a_quiet_lab_keeps_hearing_from_its_host() {
    in_lab(|| {
        for _ in 0..5 {
            let read =
                || fs::read_to_string("/proc/1/io").unwrap().lines().next().map(str::to_owned);
            let before = read();
            wait_until("its first process has read more", || read() != before);
        }
    });
}

#[test]
fn a_lab_that_panics_is_a_failure() {
    let error = host().exits(1, "lab -- sh -c 'echo c > /proc/sysrq-trigger'");
    assert_has(&error, "the lab ended before its command did");
    assert_has(&error, "Kernel panic");
}

#[test]
fn a_lab_dies_with_its_caller() {
    let host = host();
    let mut lab = host.spawn("lab -- sh -c 'echo up; sleep 1000'");
    BufReader::new(lab.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let is_child = |status: String| status.contains(&format!("\nPPid:\t{}\n", lab.id()));
    let mut children = processes
        .filter(|entry| fs::read_to_string(entry.path().join("status")).is_ok_and(is_child));
    let qemu = children.next().unwrap().file_name().to_str().unwrap().parse().unwrap();
    lab.kill().unwrap();
    lab.wait().unwrap();
    wait_until("QEMU has ended", || !is_alive(qemu));
}

#[test]
fn without_a_command_it_gives_a_shell_on_the_terminal() {
    let host = host();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let end = || terminal.slave.try_clone().unwrap();
    let mut lab = host.command("lab").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    drop(terminal.slave);
    let (mut terminal, mut screen) = (fs::File::from(terminal.master), Vec::new());
    terminal.read_exact(&mut [0; 1]).unwrap();
    terminal.write_all(b"tty; no-such-program\r\x04").unwrap();
    let _until_it_closes = terminal.read_to_end(&mut screen);
    assert_has(&String::from_utf8_lossy(&screen), "/dev/pts/0");
    assert_eq!(lab.wait().unwrap().code(), Some(127));
}

#[test]
fn the_demo_runs_to_its_end_and_leaves_nothing() {
    let mut host = host();
    fs::create_dir(host.path("tmp")).unwrap();
    host.set("TMPDIR", host.path("tmp"));
    let story = host.ok("demo");
    println!("{story}");
    for part in
        ["heard hello world red", "heard hello world green", "heard hello world blue", "FETCHED"]
    {
        assert_has(&story, part);
    }
    assert_eq!(story.contains("runs in the lab"), !mvm_lab::kvm_boots_linux());
    assert_eq!(files(&host.path("")).len(), 0);
}

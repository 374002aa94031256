//! `exec` and `cp`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Child, Stdio};

use serde_json::json;

use crate::support::*;

fn host_with_vm() -> Host {
    let host = Host::with_booted();
    host.clone_of("booted --name vm");
    host
}

/// Starts a script, and waits for its first line.
fn started(host: &Host, flags: &str, script: &str) -> Child {
    let mut child = host
        .command(&format!("exec {flags} vm -- sh -c"))
        .arg(script)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    child
}

#[test]
fn a_command_has_its_own_streams_settings_and_status() {
    with_linux(|| {
        let mut host = host_with_vm();
        let output = host.output("exec vm -- sh -c 'echo out; cat; echo err >&2; exit 42'");
        assert_eq!(
            (output.status.code(), &output.stdout[..], &output.stderr[..]),
            (Some(42), &b"out\n"[..], &b"err\n"[..])
        );
        assert_eq!(host.ok("exec vm printf %s| '$(x); *' '' -e"), "$(x); *||-e|");

        let input = noise("input", 3 << 20);
        fs::write(host.path("input"), &input).unwrap();
        let echoed = host
            .command("exec -i vm cat")
            .stdin(File::open(host.path("input")).unwrap())
            .output()
            .unwrap();
        assert!(echoed.status.success() && echoed.stdout == input);

        let mut reopened = host.command("exec -it -u app vm cat /dev/stdin");
        fs::write(host.path("input"), "abc").unwrap();
        assert_eq!(run(reopened.stdin(File::open(host.path("input")).unwrap())), "abcabc");
        assert_eq!(
            run(host
                .command("exec -i -u app vm cat /dev/stdin")
                .stdin(File::open(host.path("input")).unwrap())),
            "abc"
        );
        host.sh("vm", "printf '#!/bin/sh\\r\\n' > /crlf; chmod +x /crlf");

        let show = "sh -c 'echo $(id -u):$(id -g) $PWD $HOME $FROM_IMAGE $A $B > /dev/stdout'";
        assert_eq!(host.ok(&format!("exec vm {show}")), "0:0 /www /root a b\n");
        host.set("B", "mine");
        let flags = "-u app -w ../tmp -e FROM_IMAGE=c -e A=x=y -e B";
        assert_eq!(
            host.ok(&format!("exec {flags} vm {show}")),
            "1000:100 /tmp /home/app c x=y mine\n"
        );

        for (arguments, status, cause) in [
            ("vm absent", 127, "cannot run \"absent\": No such file"),
            ("vm /crlf", 127, "its first line ends in CRLF"),
            ("vm /blob", 126, "Permission denied"),
            ("-u nobody vm true", 126, "the image has no user \"nobody\""),
            ("-w /absent vm true", 126, "there is no folder /absent"),
            ("--timeout 300ms vm sleep 1000", 124, "did not end in 0.3 s"),
            ("vm sh -c 'kill -9 $$'", 137, ""),
        ] {
            assert_has(&host.exits(status, &format!("exec {arguments}")), cause);
        }
        let expected = json!({"exit_code": 0, "stdout": "a\n", "stderr": "", "error": null});
        assert_eq!(host.json("exec vm echo a"), expected);
        assert_eq!(
            host.http("POST", "/v1/vms/vm/exec", r#"{"command": ["echo", "a"]}"#),
            (200, expected)
        );
    });
}

mod long {
    use super::*;

    #[test]
    fn a_command_gets_signals_and_a_terminal_and_ends_with_its_caller() {
        with_linux(|| {
            let host = host_with_vm();
            // It reads none of its input, and there is more of that than all buffers hold.
            let mut trapping =
                started(&host, "-i", "trap 'exit 7' TERM; echo ready; sleep 1000 & wait");
            let mut stdin = trapping.stdin.take().unwrap();
            stdin.write_all(&[0; 300 << 10]).unwrap();
            std::thread::spawn(move || stdin.write_all(&vec![0; 8 << 20]));
            signal(trapping.id().into(), Signal::SIGTERM);
            assert_eq!(trapping.wait().unwrap().code(), Some(7));

            let unread = started(&host, "--timeout 3s", "echo ready; exec yes");
            wait_until("its time is up", || host.sh("vm", "pidof yes | wc -w") == "0");
            assert_eq!(unread.wait_with_output().unwrap().status.code(), Some(124));

            let mut doomed = started(&host, "", "echo ready; sleep 1001");
            doomed.kill().and_then(|()| doomed.wait()).unwrap();
            host.sh("vm", "(sleep 0.1 &); (while echo; do sleep 0.2; done; touch /tmp/cut) &");
            wait_until("no sleeper or zombie is left", || {
                host.sh("vm", "ps -o stat,args | grep -c '^Z\\|sleep 100[01]$' || true") == "0"
            });
            host.sh("vm", "test ! -e /tmp/cut");

            let size = nix::pty::Winsize { ws_row: 33, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 };
            let terminal = nix::pty::openpty(&size, None).unwrap();
            let end = || terminal.slave.try_clone().unwrap();
            let script = "trap 'stty size' WINCH; tty; stty size; while :; do sleep 0.1; done";
            let mut shell = host
                .command("exec -it vm sh -c")
                .arg(script)
                .stdin(end())
                .stdout(end())
                .spawn()
                .unwrap();
            let (mut screen, mut seen) = (File::from(terminal.master), String::new());
            let mut read_until = |screen: &mut File, text: &str| {
                while !seen.contains(text) {
                    let mut byte = [0];
                    screen.read_exact(&mut byte).unwrap();
                    seen.push(byte[0].into());
                }
            };
            read_until(&mut screen, "/dev/pts/");
            read_until(&mut screen, "33 111");
            run(std::process::Command::new("stty").args(["rows", "44"]).stdin(end()));
            signal(shell.id().into(), Signal::SIGWINCH);
            read_until(&mut screen, "44 111");
            screen.write_all(b"\x03").unwrap();
            assert_eq!(shell.wait().unwrap().code(), Some(130));
        });
    }

    #[test]
    fn a_command_outlives_the_daemon_a_pause_and_a_snapshot_but_is_not_cloned() {
        with_linux(|| {
            let host = host_with_vm();
            let mut talker = started(&host, "-i", "echo ready; exec cat -u");
            signal(host.daemon_pid(), SIGKILL);
            host.ok("pause vm");
            assert_has(&host.fails("exec vm true"), "is paused");
            for create in ["s", "t"].map(|name| host.spawn(&format!("snapshot create vm {name}"))) {
                let output = create.wait_with_output().unwrap();
                assert!(output.status.success(), "{output:?}");
            }
            assert_eq!(host.inspect("vm")["state"], "paused");
            host.ok("resume vm");
            assert_eq!(host.sh("vm", "pidof cat | wc -w"), "1");
            host.clone_of("s --name clone");
            wait_until("the clone has ended it", || host.sh("clone", "pidof cat | wc -w") == "0");
            talker.stdin.take().unwrap().write_all(b"still here").unwrap();
            assert_eq!(talker.wait_with_output().unwrap().stdout, b"still here");

            let sleeper = started(&host, "", "echo ready; sleep 1000");
            host.ok("stop vm");
            let output = sleeper.wait_with_output().unwrap();
            assert_eq!(output.status.code(), Some(1));
            assert_has(&String::from_utf8_lossy(&output.stderr), "has ended: it was stopped");
        });
    }

    #[test]
    fn nonsense_from_a_guest_is_an_error_and_harms_nothing() {
        with_linux(|| {
            let host = host_with_vm();
            let (daemon, vmm) = (host.daemon_pid(), host.inspect("vm").number("pid"));
            for (kind, cause) in [
                (0, "protocol version"),
                (1, "past the limit"),
                (2, "malformed message"),
                (3, "[2J   no"),
            ] {
                host.sh("vm", &format!("echo probe babble {kind} > /tmp/pre-snapshot"));
                let error = host.fails("snapshot create vm s");
                assert!(error.contains(cause) && !error.contains('\x1b'), "{error}");
            }
            assert_has(&host.fails("exec vm probe babble 0"), "malformed frame");
            let (status, reply) =
                host.http("POST", "/v1/vms/vm/exec", r#"{"command": ["probe", "babble", "0"]}"#);
            assert_eq!((status, reply["error"].text("code")), (422, "guest_failed"));
            assert_eq!(host.sh("vm", "echo alive"), "alive");
            assert!(is_alive(daemon) && is_alive(vmm) && host.names("snapshot list") == ["booted"]);
        });
    }

    #[test]
    fn files_are_copied_both_ways() {
        with_linux(|| {
            let (host, content) = (host_with_vm(), noise("file", 2 << 20));
            fs::create_dir_all(host.path("a b/empty")).unwrap();
            fs::write(host.path("a b/$(x):é"), &content).unwrap();
            symlink("/etc/passwd", host.path("a b/link")).unwrap();
            host.ok("cp 'a b' vm:/tmp");
            host.ok("cp './a b/$(x):é' vm:renamed");
            host.sh("vm", "cmp /tmp/a*/*x* /www/renamed; chmod 750 /tmp/a*/*x*");
            host.ok("cp 'vm:/tmp/a b' back");
            assert!(fs::read(host.path("back/$(x):é")).unwrap() == content);
            assert_eq!(host.path("back/$(x):é").metadata().unwrap().mode() & 0o777, 0o750);
            assert!(host.path("back/empty").is_dir() && host.path("back/link").is_symlink());

            assert_has(&host.fails("cp vm:/absent out"), "cannot read /absent: No such file");
            assert_has(&host.fails("cp absent vm:/"), "cannot read absent: No such file");
            assert_has(
                &host.fails("cp back vm:/absent/folder"),
                "cannot copy to /absent/folder: No such file",
            );
            assert_has(&host.exits(2, "cp back out"), "VM:PATH");
            assert!(!host.path("out").exists());
        });
    }
}

//! The files, ports and metadata of a Linux guest, through sleep and after its end.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::lasting::{get, host_port};
use crate::support::*;

#[test]
fn a_linux_guest_wakes_for_its_clients_and_keeps_its_files_after_its_end() {
    with_linux(|| {
        let host = Host::with_booted();
        fs::write(host.path("metadata"), "for this VM alone").unwrap();
        let port = host_port(&host.clone_of("booted --name vm -p 0:80 --metadata metadata"));
        let identity = format!("cat {BOOT_ID} /run/mvm/metadata; hostname");
        let before = host.sh("vm", &format!("echo unsynced > /www/page; {identity}"));
        host.ok("sleep vm");
        assert_eq!(host_port(&host.inspect("vm")), port);
        assert_eq!(get(port, "/page"), "unsynced\n");

        // While no daemon runs, another program takes the port.
        host.ok("shutdown");
        let intruder = TcpListener::bind(("127.0.0.1", port)).unwrap();
        assert_has(&host.fails("wake vm"), &format!("cannot listen on 127.0.0.1:{port}"));
        assert_eq!(host.inspect("vm")["state"], "asleep");
        drop(intruder);
        assert_eq!(host.sh("vm", &identity), before);
        for file in files(&host.path("home/run"))
            .iter()
            .filter(|file| !file.to_string_lossy().contains("overlay-"))
        {
            assert!(
                !String::from_utf8_lossy(&fs::read(file).unwrap_or_default())
                    .contains("this VM alone")
            );
        }

        // A fork's files last although its parent is gone. As PID 1, its server takes no SIGTERM.
        host.ok(&format!(
            "fork vm --name child -p 0:80 --metadata metadata {}",
            Host::timeout_flags()
        ));
        host.ok("stop vm");
        host.sh("child", "echo also >> /www/page");
        assert_eq!(host.json("kill child --timeout 100ms")[0]["exit_code"], 137);
        assert_has(&host.fails("exec child -- true"), "has ended");
        host.ok("start child");
        assert_eq!(
            host.sh("child", "cat /www/page /run/mvm/metadata"),
            "unsynced\nalso\nfor this VM alone"
        );
    });
}

#[test]
fn an_ended_vm_can_be_copied_from_and_into_and_committed_after_its_image_is_collected() {
    with_linux(|| {
        let mut host = Host::for_images();
        host.ok("key generate key");
        host.set("MVM_KEY", host.path("key"));
        host.ok(&format!("image import '{}' busybox", busybox_image()));
        host.ok("volume create data --size 64M");
        fs::create_dir(host.path("folder")).unwrap();
        fs::write(host.path("folder/secret"), "very-private\n").unwrap();
        host.run_image("busybox --name job -v data:/data -v ./folder:/f:ro -- sh -c 'cat /in /data/in; cat /f/secret >> /out; exit 3'");
        assert_eq!(host.ok("wait job"), "3\n");
        host.ok("image rm busybox");
        host.ok("shutdown");
        host.ok("store gc --grace 0");
        for file in files(&host.path("home/run"))
            .iter()
            .filter(|it| it.to_string_lossy().contains("overlay-"))
        {
            assert!(!String::from_utf8_lossy(&data_of(file)).contains("very-private"));
        }

        host.ok("key generate new");
        host.ok("key change new");
        host.remove("key");
        host.set("MVM_KEY", host.path("new"));
        host.ok("cp job:/out out");
        assert_eq!(fs::read_to_string(host.path("out")).unwrap(), "very-private\n");
        fs::write(host.path("in"), "copied in\n").unwrap();
        host.ok("cp in job:/data/in");
        host.ok("image commit job result");
        assert_eq!(host.inspect("job")["state"], "exited");
        host.ok("start job");
        assert_eq!(host.ok("wait job"), "3\n");
        assert_eq!(host.ok("logs job"), "copied in\n");
        let flags = Host::timeout_flags();
        let command = format!(
            "run --memory 256 {flags} result -v data:/v:ro -- sh -c 'cat /out /v/in; ! touch /v/x'"
        );
        assert_eq!(host.ok(&command), "very-private\ncopied in\n");
        host.ok("cp job:/out out");
        assert_eq!(fs::read_to_string(host.path("out")).unwrap(), "very-private\n".repeat(2));
    });
}

#[test]
fn a_wake_keeps_the_guests_own_settings_and_outlasts_a_failed_hook() {
    with_linux(|| {
        let host = Host::for_images();
        // As in images with systemd, these links lead into an empty /run.
        let layer = "mkdir -p etc/mvm/hooks; ln -s ../run/resolve/stub etc/resolv.conf; ln -s /run/lock lock; \
                     printf '#!/bin/sh\\n! test -e /fail' > etc/mvm/hooks/post-restore; \
                     chmod +x etc/mvm/hooks/*; tar -cf links.tar etc lock";
        run(Command::new("sh").args(["-ec", layer]).current_dir(host.path("")));
        let layers = [busybox_layers(), vec![host.path("links.tar")]].concat();
        host.import_with_config("image", &layers, &json!({"Volumes": {"/lock/app": {}}}));
        host.run_image("image --name vm");
        assert_eq!(host.sh("vm", "stat -f -c %t /lock/app"), "ef53");
        host.sh("vm", "mount -t tmpfs none /run; echo mine > /etc/resolv.conf; touch /fail");

        host.ok("sleep vm");
        assert_has(&host.fails("wake vm"), "post-restore");
        assert_eq!(host.sh("vm", "cat /etc/resolv.conf; rm /fail"), "mine");
        host.sh("vm", "! mount -o remount,ro /etc/hosts");
        host.ok(&format!("fork vm --name child {}", Host::timeout_flags()));
        assert_eq!(host.sh("child", "hostname"), "child");
    });
}

#[test]
fn the_third_ctrl_c_on_a_terminal_ends_a_command_that_cannot_see_it() {
    with_linux(|| {
        let host = Host::with_booted();
        let terminal = nix::pty::openpty(None, None).unwrap();
        let end = || terminal.slave.try_clone().unwrap();
        let script = "trap 'echo caught; n=$((n + 1))' INT; n=0; echo ready; \
                      while test $n -lt 4; do sleep 0.1; done; trap - INT; exec tail -f /www/index.html";
        let run = format!("run busybox --name vm --memory 256 {} -- sh -c", Host::timeout_flags());
        let mut run = host.command(&run).arg(script).stdin(end()).stdout(end()).spawn().unwrap();
        let mut screen = fs::File::from(terminal.master);
        let mut lines = BufReader::new(screen.try_clone().unwrap()).lines().map(Result::unwrap);
        // A command with a handler gets every press.
        for expected in ["ready", "caught", "caught", "caught"] {
            assert!(lines.any(|line| line.contains(expected)));
            screen.write_all(b"\x03").unwrap();
        }
        wait_until("it has no handler", || host.sh("vm", "cat /proc/1/comm") == "tail");
        screen.write_all(b"\x03\x03\x03").unwrap();
        assert_eq!(run.wait().unwrap().code(), Some(137));
    });
}

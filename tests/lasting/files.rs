//! The files, ports and metadata of a Linux guest, through sleep and after its end.

use std::fs;
use std::net::TcpListener;

use super::{get, host_port};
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

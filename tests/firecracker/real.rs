//! mvm's page handler under a real Firecracker, from the folder that `FIRECRACKER_DIR` names.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::client::Machine;
use super::pages::{start_serving, summary};
use crate::support::*;

#[test]
#[ignore = "needs a build of Firecracker: set FIRECRACKER_DIR, and pass --ignored"]
fn firecracker_restores_its_full_and_diff_snapshots_from_minio_through_mvms_handler() {
    let folder =
        env::var_os("FIRECRACKER_DIR").expect("set FIRECRACKER_DIR to Firecracker's folder");
    let start = |host: &Host, name| {
        let mut command = Command::new(Path::new(&folder).join("firecracker"));
        command.args(["--level", "Off"]);
        Machine::start(host, command, name)
    };
    let bucket = Bucket::new();
    let [builder, host] = [(); 2].map(|()| Host::on(&bucket));
    let mut source = start(&builder, "source");
    source.boot_witness();
    for (count, kind, parent) in [(1, "Full", ""), (2, "Diff", "--parent Full")] {
        assert_eq!(source.ask("r"), format!("OK {count}"));
        source.snapshot(kind, kind);
        let files = format!("--firecracker-state {kind}.state --firecracker-memory {kind}.memory");
        assert_eq!(builder.exits(0, &format!("snapshot import {kind} {files} {parent}")), "");
    }
    host.ok("snapshot export Full --firecracker-state state --firecracker-memory memory");
    for file in ["state", "memory"] {
        assert!(
            fs::read(host.path(file)).unwrap()
                == fs::read(builder.path(&format!("Full.{file}"))).unwrap()
        );
    }

    for (name, arguments, next) in
        [("a", "Full", 2), ("b", "Diff --record --force", 3), ("c", "Diff", 3)]
    {
        let (server, mut clone) = (start_serving(&host, arguments), start(&host, name));
        clone.load("served", "Uffd", "uffd.sock");
        assert_eq!(clone.ask("v"), format!("OK {next}"));
        clone.type_line("q");
        println!("{arguments}: {}", summary(server));
    }
}

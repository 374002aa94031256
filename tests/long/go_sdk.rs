use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use super::fixture;
use crate::support::*;

#[test]
fn firecracker_go_sdk_boots_pauses_snapshots_and_restores_a_vm() {
    needs_kvm!();
    let host = Host::new();
    symlink(MVM, host.path("firecracker")).and(fs::write(host.path("drive"), [0; 4096])).unwrap();
    let path = format!("{}:{}", host.path("").display(), env::var("PATH").unwrap());
    let mut client = Command::new(fixture("go-sdk"));
    let answers =
        run(client.args([witness(), "drive"]).env("PATH", path).current_dir(host.path("")));
    assert_eq!(answers, "READY\nOK 1\nPaused\nOK 2\nRunning\nOK 2\n");
}

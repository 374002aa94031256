//! Each way to install mvm gives one that needs nothing of the checkout.

use super::installs::{checkout, target};
use super::machine::Machine;
use crate::support::*;

fn works_without_the_checkout(mut machine: Machine) {
    machine.run(r#"cp -r "$1" image"#, &[&busybox_image()]);
    machine.hide(target());
    machine.hide(&checkout());
    assert!(
        !machine
            .shell(r#"ls "$1" || ls "$2""#, &[&MVM, &checkout().join("cli")])
            .output()
            .unwrap()
            .status
            .success()
    );

    machine.set("MVM_LINUX", machine.path("nowhere"));
    assert_has(&machine.fails("demo"), "run `mvm setup`");
    // This is where `mvm setup` puts it. Running that would take the network.
    machine.set("MVM_LINUX", "");
    machine
        .run(r#"mkdir -p .local/share/mvm; ln -s "$1" .local/share/mvm/linux"#, &[&linux().root]);
    assert_has(&machine.ok("demo"), "heard hello world blue");

    machine.set("MVM_STORE", machine.path("store"));
    machine.ok("image import image busybox");
    let lab = if mvm_lab::kvm_boots_linux() { "" } else { "lab -- mvm" };
    let run = format!("{lab} run busybox --memory 256 {} -- cat index.html", Host::timeout_flags());
    assert_eq!(machine.ok(&run), "hello\n");
}

fn has_its_manual_and_completions(machine: &Machine, prefix: &str) {
    assert_has(&machine.run("man -w mvm", &[]), prefix);
    let page = machine.run("man mvm-snapshot-restore", &[]);
    assert_has(&page, "--no-prefetch");
    assert_has(&page, concat!("mvm ", env!("CARGO_PKG_VERSION")));
    let dead_links = r#"cd "$1/share/doc/mvm"; grep -ro --include='*.md' '](\.\./[^)#]*' docs |
        while IFS=: read -r page link; do test -e "${page%/*}/${link#??}" || echo "$page $link"; done"#;
    assert_eq!(machine.run(dead_links, &[&prefix]), "");
    assert_has(&machine.run("man mvm-firecracker", &[]), "--api-sock");
    let complete = r#". "$1/share/bash-completion/completions/mvm"
        COMP_WORDS=(mvm snapshot res) COMP_CWORD=2; _mvm mvm res snapshot; echo "${COMPREPLY[@]}""#;
    assert_eq!(machine.run(r#"bash -c "$1" bash "$2""#, &[&complete, &prefix]), "restore");
    // It exits with 0 on a setting that it ignores, and only says so.
    assert_eq!(machine.run("systemd-analyze verify mvm.service 2>&1", &[]), "");
}

#[test]
fn the_deb_runs_the_demo_and_an_image_and_can_be_removed() {
    let machine = Machine::new();
    machine.install_deb();
    has_its_manual_and_completions(&machine, "/usr");
    machine.run("dpkg --no-triggers --purge mvm; test ! -e /usr/bin/mvm", &[]);
    machine.install_deb();
    works_without_the_checkout(machine);
}

#[test]
fn the_tarball_runs_the_demo_and_an_image() {
    let machine = Machine::new();
    machine.install_tarball();
    has_its_manual_and_completions(&machine, "/usr/local");
    works_without_the_checkout(machine);
}

#[test]
fn cargo_install_from_git_runs_the_demo_and_an_image() {
    let machine = Machine::new();
    machine.install_from_git();
    works_without_the_checkout(machine);
}

//! Tests of the sandbox. Each case confines a process of its own, which is this test program run
//! again.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Output};
use std::{env, ptr, thread};

use nix::libc;

use super::*;

const CASE: &str = "MVM_TEST_CASE";

fn run_case(case: &str) -> Output {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(CASE, case).output().unwrap()
}

fn exit(status: i32) -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(status) }
}

#[test]
fn a_call_outside_a_threads_list_ends_the_process_and_is_named() {
    use ThreadRole::*;
    const KVM_RUN: i64 = 0xae80;
    const TIOCSTI: i64 = 0x5412;
    let (executable, anonymous) = (libc::PROT_EXEC.into(), libc::MAP_ANONYMOUS.into());
    let new_user = i64::from(libc::CLONE_NEWUSER | libc::SIGCHLD);
    // Each fails harmlessly where it is allowed.
    let cases: [(ThreadRole, i64, [i64; 4], bool); _] = [
        (Setup, libc::SYS_socket, [-1; 4], false),
        (Setup, libc::SYS_execve, [0; 4], false),
        (Setup, libc::SYS_open, [0; 4], false),
        (Setup, libc::SYS_fchmod, [-1; 4], false),
        (Setup, libc::SYS_mmap, [0, 0, executable, anonymous], false),
        (Setup, libc::SYS_clone, [new_user | i64::from(libc::CLONE_FS), 0, 0, 0], false),
        (Setup, libc::SYS_tgkill, [-1, -1, 0, 0], false),
        (Setup, libc::SYS_ioctl, [-1, TIOCSTI, 0, 0], false),
        (Vcpu, libc::SYS_ioctl, [-1, KVM_RUN, 0, 0], true),
        (Device, libc::SYS_ioctl, [-1, KVM_RUN, 0, 0], false),
        (Control, libc::SYS_ioctl, [-1, KVM_RUN, 0, 0], false),
        (Control, libc::SYS_sendmsg, [-1, 0, 0, 0], true),
        (
            Control,
            libc::SYS_socketpair,
            [libc::AF_UNIX.into(), libc::SOCK_DGRAM.into(), 0, 0],
            false,
        ),
        (Vcpu, libc::SYS_sendmsg, [-1, 0, 0, 0], false),
        (Vcpu, libc::SYS_rt_sigaction, [libc::SIGBUS.into(), 0, 0, 0], true),
        (Vcpu, libc::SYS_rt_sigaction, [libc::SIGSYS.into(), 0, 0, 0], false),
        (Setup, libc::SYS_rt_sigaction, [libc::SIGUSR1.into(), 0, 0, 0], true),
        (Device, libc::SYS_pwrite64, [-1, 0, 0, 0], true),
    ];
    if let Ok(case) = env::var(CASE) {
        let (role, call, [a, b, c, d], _) = cases[case.parse::<usize>().unwrap()];
        confine().unwrap();
        // SAFETY: none of the cases passes a pointer that is valid.
        let make = move || _ = unsafe { libc::syscall(call, a, b, c, d, 0, 0) };
        role.spawn("case", make).unwrap().join().unwrap();
        exit(0);
    }
    for (index, (_, call, _, is_allowed)) in cases.into_iter().enumerate() {
        let output = run_case(&index.to_string());
        let report = format!("mvm-vmm: system call {call} is outside its seccomp list\n");
        let expected = if is_allowed { (0, "") } else { (seccomp::STATUS, &*report) };
        let found = (output.status.code().unwrap(), &*String::from_utf8_lossy(&output.stderr));
        assert_eq!(found, expected, "case {index}");
    }
}

#[test]
fn each_layer_by_itself_keeps_a_store_a_siblings_files_and_a_writable_base_out_of_reach() {
    let Ok(case) = env::var(CASE) else {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
        fs::write(folder.path().join("pack"), "pages").unwrap();
        let _sibling = mvm_wire::bind(&folder.path().join("control.sock")).unwrap();
        let reached = |layer: &str| {
            let output = run_case(&format!("{layer} {}", folder.path().display()));
            assert!(output.status.success(), "{layer}: {output:?}");
            String::from_utf8(output.stderr).unwrap()
        };
        assert_eq!(reached("none"), "store sibling base ");
        assert_eq!(reached("all"), "");
        for layer in ["root", "uid"] {
            assert_eq!(
                reached(layer),
                if nix::unistd::geteuid().is_root() { "" } else { "absent" }
            );
        }
        // It does not cover connecting to a socket, or a file that lies in no folder.
        assert!(!reached("landlock").contains("store"));
        return;
    };
    let (layer, folder) = case.split_once(' ').unwrap();
    let writable = crate::memory::new_file("base").unwrap();
    writable.set_len(4096).unwrap();
    nix::sys::stat::fchmod(&writable, nix::sys::stat::Mode::from_bits_retain(0o600)).unwrap();
    let base = File::open(format!("/proc/self/fd/{}", writable.as_raw_fd())).unwrap();
    drop(writable);
    let is_in_force = match layer {
        "all" => confine().is_ok(),
        "root" => jail::unshare().and_then(|()| jail::enter_empty_root()).is_ok(),
        "uid" => jail::take_own_uid().is_ok(),
        "landlock" => enter_landlock().unwrap() != RulesetStatus::NotEnforced,
        _ => true,
    };
    if !is_in_force {
        eprint!("absent");
        exit(0);
    }
    let (fd, prot) = (base.as_raw_fd(), libc::PROT_WRITE);
    // SAFETY: the kernel picks the address, and nothing is written there.
    let shared = unsafe { libc::mmap(ptr::null_mut(), 4096, prot, libc::MAP_SHARED, fd, 0) };
    let reopened = File::options().write(true).open(format!("/proc/self/fd/{fd}"));
    for (what, is_reached) in [
        ("store", File::open(format!("{folder}/pack")).is_ok()),
        // Under seccomp, making a socket ends the process.
        (
            "sibling",
            layer != "all" && UnixStream::connect(format!("{folder}/control.sock")).is_ok(),
        ),
        ("base", reopened.is_ok() || shared != libc::MAP_FAILED),
    ] {
        if is_reached {
            eprint!("{what} ");
        }
    }
    exit(0);
}

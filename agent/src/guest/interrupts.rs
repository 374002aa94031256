//! Lets Ctrl-C on a terminal end a main command that has no handler for SIGINT.
//!
//! The kernel drops such a signal for a PID 1. The caller's terminal is in raw mode, so its user would
//! have no way to end the run.

use std::fs::{self, File};

use nix::libc::SIGINT;
use nix::sys::termios::{LocalFlags, SpecialCharacterIndices, tcgetattr};
use nix::unistd::tcgetpgrp;

/// After so many presses, the command is killed. It is what `mvm run` allows without a terminal.
pub(super) const MAX_IGNORED_INTERRUPTS: usize = 3;

/// How many bytes of `input` will make `terminal` send the process `pid` a SIGINT that it neither
/// catches, ignores nor blocks.
pub(super) fn count_ignored(terminal: &File, pid: i32, input: &[u8]) -> usize {
    let Ok(settings) = tcgetattr(terminal) else { return 0 };
    let key = settings.control_chars[SpecialCharacterIndices::VINTR as usize];
    let presses = input.iter().filter(|&&byte| byte == key).count();
    let is_signalled = presses > 0
        && settings.local_flags.contains(LocalFlags::ISIG)
        && tcgetpgrp(terminal).is_ok_and(|group| group.as_raw() == pid);
    if is_signalled && has_default_action(pid) { presses } else { 0 }
}

fn has_default_action(pid: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    ["SigBlk:", "SigIgn:", "SigCgt:"].iter().all(|field| {
        let mask = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix(field)?.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> (SIGINT - 1) & 1 == 0)
    })
}

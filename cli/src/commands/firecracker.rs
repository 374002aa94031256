//! `mvm firecracker`: runs one VM behind Firecracker's API, without the daemon.

use std::env;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use mvm_firecracker::Options;
use mvm_lab::RawMode;

use super::{success, termination_signal};

pub async fn run(options: Options) -> Result<ExitCode> {
    let (vmm, interrupted) = (env::current_exe()?.with_file_name("mvm-vmm"), termination_signal()?);
    let mut raw = Vec::new();
    let on_start = || raw.extend(io::stdin().is_terminal().then(RawMode::enter));
    tokio::select! {
        result = mvm_firecracker::serve(options, vmm, on_start) => result.map(success),
        status = interrupted => Ok(status),
    }
}

//! `mvm setup`: installs a guest kernel and helper programs. It embeds the part of `scripts/setup`
//! that an installed mvm needs, so it works without a checkout.

use std::io;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::success;
use crate::output::Output;

const SCRIPT: &str = concat!(
    "set -euo pipefail\n",
    include_str!("../../../scripts/env.sh"),
    include_str!("../../../scripts/runtime.sh"),
    "begin\ninstall_runtime \"$@\"\n",
);

pub fn run(out: Output, no_lab: bool) -> Result<ExitCode> {
    let data = mvm_linux::data_folder().context("set HOME or XDG_DATA_HOME")?;
    let mut bash = Command::new("bash");
    bash.args(["-c", SCRIPT, "mvm setup"]).args((!no_lab).then_some("qemu-system-x86"));
    // A systemd unit or a container may have no HOME.
    bash.envs(std::env::home_dir().map(|home| ("HOME", home)));
    let status = bash.stdout(io::stderr()).status().context("cannot run bash")?;
    ensure!(status.success(), "set-up did not finish; it is safe to run again");
    out.show(&json!({ "folder": data }), |_| "Done. `mvm doctor` checks the rest.".to_owned())
        .map(success)
}

//! Runs a benchmark inside `mvm lab`, for a host whose KVM cannot boot Linux.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{self, Path};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};

use super::figures::Figures;
use crate::child::ChildProcess;
use crate::wait::WaitLimit;
use crate::{Context, scratch};

pub const MEMORY_BYTES: u64 = 4 << 30;
/// How many of a guest's timeouts a whole benchmark may last. Only a lab that hangs takes as long.
const TIMEOUTS_FOR_A_RUN: u32 = 30;

/// Runs `mvm bench WORDS` in a new lab, and passes its progress on. The lab can write to
/// `output` and `shared`.
pub fn run(
    words: &[OsString],
    output: Option<&Path>,
    shared: &Path,
    timeout: Duration,
    context: &Context,
) -> Result<Figures> {
    let scratch = scratch::create()?;
    let (report, log) = (scratch.path().join("report"), scratch.path().join("log"));
    let output = output.map(path::absolute).transpose()?;
    let mut command = Command::new(&context.program);
    command.args(["lab", "--xsave", "--memory", &(MEMORY_BYTES >> 20).to_string()]);
    for folder in output.as_deref().into_iter().chain([shared]) {
        command.arg("--share").arg(folder);
    }
    command.arg("--").arg(&context.program).args(["--json", "bench"]).args(words);
    if let Some(folder) = &output {
        command.arg("--output").arg(folder);
    }
    command.stdin(Stdio::null()).stdout(File::create(&report)?);

    let mut lab = ChildProcess::start(&mut command, log.clone())?;
    let mut progress = File::open(log)?;
    let limit = WaitLimit::new(timeout.saturating_mul(TIMEOUTS_FOR_A_RUN), context.stop.clone());
    let status = limit.poll_until(|| {
        let status = lab.child.try_wait()?;
        // As in `print_status`, a failed write does not stop the benchmark.
        let _ = io::copy(&mut progress, &mut io::stderr());
        Ok(status)
    })?;
    ensure!(status.success(), "in the lab: {}", lab.last_log_line());
    serde_json::from_slice(&fs::read(report)?).context("cannot read the report from the lab")
}

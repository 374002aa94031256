//! `mvm bench e2b`: times a new sandbox and its first command, through E2B's SDK and through mvm's API.
//!
//! `e2b_rounds.py` takes the samples, so that both ways have a client in the same language.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use mvm_wire::units::parse_duration;

use crate::args::count;
use crate::child::{ChildProcess, output_of};
use crate::http::Connection;
use crate::mvm::{Daemon, Store};
use crate::report::{Case, Host, Measure, Report, Sample, Samples, Setup};
use crate::wait::{Timeouts, WaitLimit};
use crate::{Context, Lab, scratch};

const SCRIPT: &str = include_str!("e2b_rounds.py");

#[derive(Debug, Args)]
pub struct E2bBench {
    /// The template: an image with bash, as a path or in a registry
    image: String,
    /// A Python that has the package `e2b`
    #[arg(long, value_name = "FILE", default_value = "python3")]
    python: PathBuf,
    /// How many rounds to keep
    #[arg(long, value_name = "N", default_value_t = 21, value_parser = count())]
    runs: usize,
    /// How long the template may take to get ready, and then each round
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Write the report as JSON, and its plot as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
}

pub fn run(args: &E2bBench, context: &Context) -> Result<Report> {
    ensure!(
        context.lab == Lab::NotNeeded,
        "this host's KVM cannot boot Linux; run this under `mvm lab`"
    );
    let (timeouts, scratch) = (Timeouts::new(args.timeout, context), scratch::create()?);
    let (folder, wait_limit) = (scratch.path(), &timeouts.wait_limit);
    output_of(Command::new(&args.python).args(["-c", "import e2b"]), wait_limit)?;
    let daemon = Daemon::start(&context.program, folder, timeouts.clone())?;
    let listen = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let random = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    let key = format!("e2b_{}", random.trim().replace('-', ""));
    fs::write(folder.join("keys"), &key)?;
    let mut command = daemon.command();
    command.args(["e2b", "--listen", &listen.to_string(), "--token-file"]).arg(folder.join("keys"));
    command.arg(format!("--template=base={}", args.image)).stdin(Stdio::null());
    command.arg(format!("--ready-timeout={}ms", args.timeout.as_millis()));
    let mut gateway = ChildProcess::start(&mut command, folder.join("gateway.log"))?;
    let stream = gateway.wait_for(wait_limit, || TcpStream::connect(listen).ok())?;
    let ready = Connection::new(stream, wait_limit.clone()).call("GET", "/health", None);
    ready.with_context(|| format!("the gateway did not start ({})", gateway.last_log_line()))?;

    // The first round is not kept.
    let (rounds, url) = (1 + args.runs, format!("http://{listen}"));
    let mut python = Command::new(&args.python);
    python.args(["-c", SCRIPT]).arg(daemon.socket()).arg(rounds.to_string());
    python.envs([("E2B_API_KEY", &*key), ("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url)]);
    let limit =
        WaitLimit::new(args.timeout.saturating_mul(rounds.try_into()?), context.stop.clone());
    let mut samples = Samples::default();
    for line in output_of(python.env("no_proxy", "*"), &limit)?.lines().skip(2) {
        let (case, ms) = line.split_once(' ').context("the script has printed no sample")?;
        samples.add(&Case::mvm(case).against("api"), Measure::Reply, Sample::new(ms.parse()?));
    }
    let setup = Setup {
        guest: args.image.clone(),
        request: "a command in `bash -l`, in a VM from a warmed pool".to_owned(),
        runs: args.runs,
        concurrency: Some(1),
        page_cache_is_warm: true,
        store_is_in_memory: scratch::is_in_memory(folder, context),
        ..Setup::default()
    };
    let version = daemon.connect(&Store::local(&folder.join("store"))?)?.version()?;
    Ok(Report::new("e2b", setup, Host::describe(context.is_emulated, version, None), samples))
}

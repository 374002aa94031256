//! `mvm bench router`: times requests to a service, straight and through `mvm router` in turn.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use mvm_api::{Instance, Port, RunVm};
use mvm_wire::units::parse_duration;

use crate::args::count;
use crate::child::ChildProcess;
use crate::http::Connection;
use crate::mvm::{self, Client, Daemon, Launch, Store};
use crate::report::{Case, Host, Measure, Report, Sample, Samples, Setup};
use crate::timing::timed;
use crate::wait::Timeouts;
use crate::{Context, scratch};

/// The guest of `fixtures/kernels/server`, and its port.
const SERVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/server"));
const PORT: u16 = 8080;
/// A round has this many requests of each kind. The first round is not kept.
const REQUESTS: usize = 200;

#[derive(Debug, Args)]
pub struct RouterBench {
    /// How many rounds of 200 requests to keep
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count())]
    runs: usize,
    /// How long the guest may take to start or to reply
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// Write the report as JSON, and its plot as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
}

pub fn run(args: &RouterBench, context: &Context) -> Result<Report> {
    let (timeouts, scratch) = (Timeouts::new(args.timeout, context), scratch::create()?);
    let (folder, wait_limit) = (scratch.path(), &timeouts.wait_limit);
    let daemon = Daemon::start(&context.program, folder, timeouts.clone())?;
    let mut client = daemon.connect(&Store::local(&folder.join("store"))?)?;
    // With two hosts, the router has a choice to make.
    let services = start_services(&mut client, folder)?;
    let listen = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let mut command = mvm::command(&context.program, folder);
    command.args(["router", "--listen", &listen.to_string()]).stdin(Stdio::null());
    command.arg(format!("--route=*={},{}", services[0], services[1]));
    let mut router = ChildProcess::start(&mut command, folder.join("router.log"))?;
    let routed = router.wait_for(wait_limit, || TcpStream::connect(listen).ok())?;
    let mut ways =
        [("direct", TcpStream::connect(services[0])?), ("routed", routed)].map(|(name, it)| {
            (Case::mvm(name).against("direct"), Connection::new(it, wait_limit.clone()))
        });

    let mut samples = Samples::default();
    for number in 0..(1 + args.runs) * REQUESTS {
        for (case, connection) in &mut ways {
            let (response, ms) = timed(|| connection.call("GET", "/", None))?;
            ensure!(response.is_success(), "{case} got the status {}", response.status);
            if number >= REQUESTS {
                samples.add(case, Measure::Total, Sample::new(ms));
            }
        }
    }
    let setup = Setup {
        guest: "the built-in HTTP server".to_owned(),
        request: "GET /, on a connection that stays open".to_owned(),
        runs: args.runs,
        concurrency: Some(1),
        page_cache_is_warm: true,
        store_is_in_memory: scratch::is_in_memory(folder, context),
        ..Setup::default()
    };
    Ok(Report::new(
        "router",
        setup,
        Host::describe(context.is_emulated, client.version()?, None),
        samples,
    ))
}

/// Starts two services of one snapshot, and returns their addresses.
fn start_services(client: &mut Client, folder: &Path) -> Result<[SocketAddr; 2]> {
    let kernel = folder.join("server");
    fs::write(&kernel, SERVER)?;
    let request = RunVm {
        kernel: Some(kernel),
        memory_bytes: Some(16 << 20),
        ready_port: Some(PORT),
        ..RunVm::default()
    };
    let ports = vec![Port::tcp(Ipv4Addr::LOCALHOST.into(), 0, PORT)];
    let instance = Instance { ports, ..Instance::default() };
    let vm = client.launch(Launch::Boot(Box::new(request)), instance)?;
    client.snapshot(&vm.name, "server")?;
    client.stop(&vm.name)?;
    Ok([client.create_service("a", "server", PORT)?, client.create_service("b", "server", PORT)?])
}

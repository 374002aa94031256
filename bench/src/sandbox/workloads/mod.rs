//! The workloads of `mvm bench guest`. Each round samples every place, so that a drift in the
//! host's speed affects all places alike.

mod idle;
mod microbenchmarks;
mod starts;

use std::net::{Ipv4Addr, TcpStream};

use anyhow::{Context, Result, ensure};

use super::args::Workload;
use super::places::{Instance, Place, Testbed};
use super::rootfs::Server;
use crate::http::{Connection, Response};
use crate::memory::{self, Usage};
use crate::print_status;
use crate::report::Samples;

type Places<'a> = [Box<dyn Place + 'a>];

pub fn run(testbed: &Testbed, places: &Places, samples: &mut Samples) -> Result<()> {
    let (args, worker) = (testbed.args, &testbed.root.worker);
    for server in &testbed.root.no_op_servers {
        starts::until_reply(testbed, &warm_up(testbed, places, server)?, server, samples)?;
    }
    if args.has(Workload::Boot)
        || args.has(Workload::Idle)
        || microbenchmarks::is_any_selected(args)
    {
        let warm = warm_up(testbed, places, worker)?;
        if args.has(Workload::Boot) {
            starts::until_running(testbed, &warm, samples)?;
        }
        microbenchmarks::run(testbed, &warm, samples)?;
        if args.has(Workload::Idle) {
            idle::run(testbed, warm, samples)?;
        }
    }
    Ok(())
}

/// A place in which a server has already run. That instance is kept, paused, so that caches stay
/// warm.
struct PausedInstance<'a> {
    place: &'a dyn Place,
    /// An estimate of the memory that one more instance would take.
    bytes_per_instance: u64,
    _instance: Box<dyn Instance + 'a>,
}

fn warm_up<'a>(
    testbed: &Testbed,
    places: &'a Places,
    server: &Server,
) -> Result<Vec<PausedInstance<'a>>> {
    let warm = |place: &'a dyn Place| {
        place.prepare(server)?;
        let mut instance = place.start(server, None)?;
        ping(testbed, &*instance)?;
        // A clone's shared memory is its base, which further clones do not add to.
        let is_clone = place.system().is_clone();
        let usage = Usage::of(instance.pid()?)?;
        let bytes_per_instance = usage.anonymous + if is_clone { 0 } else { usage.shared_memory };
        instance.pause()?;
        anyhow::Ok(PausedInstance { place, bytes_per_instance, _instance: instance })
    };
    print_status(format_args!("Warming up {}", server.name));
    let failure = |place: &dyn Place| format!("cannot start {}/{}", place.system(), server.name);
    places.iter().map(|place| warm(&**place).with_context(|| failure(&**place))).collect()
}

impl PausedInstance<'_> {
    /// Fails if `count` more instances would bring the host close to running out of memory.
    fn check_memory_for(&self, count: usize) -> Result<()> {
        memory::check_room(
            format_args!("{count} instances"),
            self.bytes_per_instance * count as u64,
        )
    }
}

fn rounds(testbed: &Testbed, what: &str, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    (1..=testbed.args.runs).try_for_each(|run| {
        print_status(format_args!("{what}: round {run} of {}", testbed.args.runs));
        round()
    })
}

fn get(testbed: &Testbed, instance: &dyn Instance, path: &str) -> Result<Response> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, instance.port()))?;
    Connection::new(stream, testbed.timeouts.wait_limit.clone()).call("GET", path, None)
}

fn ping(testbed: &Testbed, instance: &dyn Instance) -> Result<()> {
    let status = get(testbed, instance, "/")?.status;
    ensure!(status == 200, "a server answered with status {status}");
    Ok(())
}

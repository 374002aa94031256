//! What is measured in each place. Each round takes one turn at every place, so that a host whose
//! speed drifts treats all alike.

mod idle;
mod loops;
mod starts;

use std::net::{Ipv4Addr, TcpStream};

use anyhow::{Context, Result, ensure};

use super::args::Workload;
use super::places::{Instance, Place, Stage};
use super::root::Server;
use crate::http::{Connection, Response};
use crate::memory::{self, Usage};
use crate::report::{Samples, System};
use crate::say;

type Places<'a> = [Box<dyn Place + 'a>];

pub fn run(stage: &Stage, places: &Places, samples: &mut Samples) -> Result<()> {
    let (args, worker) = (stage.args, &stage.root.worker);
    for server in &stage.root.no_ops {
        starts::until_reply(stage, &warm_up(stage, places, server)?, server, samples)?;
    }
    if args.has(Workload::Boot) || args.has(Workload::Idle) || loops::are_wanted(args) {
        let warm = warm_up(stage, places, worker)?;
        if args.has(Workload::Boot) {
            starts::until_running(stage, &warm, samples)?;
        }
        loops::run(stage, &warm, samples)?;
        if args.has(Workload::Idle) {
            idle::run(stage, warm, samples)?;
        }
    }
    Ok(())
}

/// A place in which a server has run. That instance stays, and so keeps the caches warm.
struct Warm<'a> {
    place: &'a dyn Place,
    /// The memory that one more instance would take.
    appetite: u64,
    _instance: Box<dyn Instance + 'a>,
}

fn warm_up<'a>(stage: &Stage, places: &'a Places, server: &Server) -> Result<Vec<Warm<'a>>> {
    let warm = |place: &'a dyn Place| {
        place.prepare(server)?;
        let mut instance = place.start(server, None)?;
        ping(stage, &*instance)?;
        // A clone's shared memory is its base.
        let is_clone = place.system() == System::Restored;
        let usage = Usage::of(instance.pid()?)?;
        let appetite = usage.anonymous + if is_clone { 0 } else { usage.shared_memory };
        instance.pause()?;
        anyhow::Ok(Warm { place, appetite, _instance: instance })
    };
    say(format_args!("Warming up {}", server.name));
    let failure = |place: &dyn Place| format!("cannot start {}/{}", place.system(), server.name);
    places.iter().map(|place| warm(&**place).with_context(|| failure(&**place))).collect()
}

impl Warm<'_> {
    /// Fails if `count` more instances would bring the host close to running out of memory.
    fn has_room(&self, count: usize) -> Result<()> {
        let [needed, free] =
            [self.appetite * count as u64 * 3 / 2, memory::available()?].map(|bytes| bytes >> 20);
        ensure!(needed <= free, "{count} instances need about {needed} MiB, and {free} are free");
        Ok(())
    }
}

fn rounds(stage: &Stage, what: &str, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    (1..=stage.args.runs).try_for_each(|run| {
        say(format_args!("{what}: round {run} of {}", stage.args.runs));
        round()
    })
}

fn get(stage: &Stage, instance: &dyn Instance, path: &str) -> Result<Response> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, instance.port()))?;
    Connection::new(stream, &[], stage.limits.patience.clone()).call("GET", path, None)
}

fn ping(stage: &Stage, instance: &dyn Instance) -> Result<()> {
    let status = get(stage, instance, "/")?.status;
    ensure!(status == 200, "a server answered with status {status}");
    Ok(())
}

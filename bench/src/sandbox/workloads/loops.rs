//! What the worker runs and times by itself. Each round gives it a new instance in each place.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{Instance, Place, Stage, Warm, get, rounds};
use crate::report::Measure::{self, Flops, Rate, Throughput, Time};
use crate::report::{Case, Sample, Samples};
use crate::sandbox::args::{Sandboxes, Workload};

/// Each case has the name by which the worker knows it.
const CASES: &[(Workload, &str, Measure)] = &[
    (Workload::Syscall, "syscall", Time),
    (Workload::File, "file-open", Time),
    (Workload::File, "file-read", Time),
    (Workload::File, "file-write", Time),
    (Workload::Block, "block-write", Throughput),
    (Workload::Block, "block-read", Throughput),
    (Workload::Net, "net-send", Throughput),
    (Workload::Net, "net-receive", Throughput),
    (Workload::Alloc, "alloc-heap", Time),
    (Workload::Alloc, "alloc-map", Time),
    (Workload::Matrix, "matrix", Flops),
    (Workload::Http, "http-rate", Rate),
    (Workload::Http, "http-bytes", Throughput),
];

/// So many operations or bytes, in so much time.
#[derive(Deserialize)]
struct Done {
    count: u64,
    ns: u64,
}

struct Turn<'a> {
    stage: &'a Stage<'a>,
    place: &'a dyn Place,
    /// The worker on the host, which is the other end of all traffic.
    outside: &'a dyn Instance,
}

pub fn are_wanted(args: &Sandboxes) -> bool {
    args.has(Workload::Cow) || CASES.iter().any(|&(workload, ..)| args.has(workload))
}

pub fn run(stage: &Stage, places: &[Warm], samples: &mut Samples) -> Result<()> {
    if !are_wanted(stage.args) {
        return Ok(());
    }
    let host = stage.on_host();
    let outside = host.start(&stage.root.worker, None)?;
    rounds(stage, "loops and transfers", || {
        places.iter().try_for_each(|&Warm { place, .. }| {
            Turn { stage, place, outside: &*outside }.take(samples)
        })
    })
}

impl Turn<'_> {
    fn take(&self, samples: &mut Samples) -> Result<()> {
        let Self { stage, place, outside } = *self;
        let no_network = stage.context.no_network.as_ref().filter(|_| place.system().is_vm());
        let dials = stage.args.has(Workload::Net) && no_network.is_none();
        let mut instance = place.start(&stage.root.worker, dials.then(|| outside.port()))?;
        for &(workload, name, measure) in CASES.iter().filter(|case| stage.args.has(case.0)) {
            let case = Case::of(place.system(), name);
            let done = match (workload, no_network) {
                (Workload::Net, Some(why)) => Ok(Err(anyhow!("{why}"))),
                (Workload::Http, _) => self.order(outside, name, instance.port()),
                _ => self.order(&*instance, name, outside.port()),
            };
            let done = done.with_context(|| case.to_string())?;
            if let Some(done) = samples.unless_missing(&case.to_string(), done) {
                samples.add(&case, measure, done.sample(measure));
            }
        }
        if stage.args.has(Workload::Cow) {
            let failure = || format!("{}/cow", place.system());
            self.copy_on_write(&mut *instance, samples).with_context(failure)?;
        }
        Ok(())
    }

    /// Times a child's first write to each page of its parent's heap, and such a write with no fork.
    fn copy_on_write(&self, parent: &mut dyn Instance, samples: &mut Samples) -> Result<()> {
        let mut keep = |name, done: Done| {
            samples.add(&Case::of(self.place.system(), name), Time, done.sample(Time));
        };
        self.order(parent, "fill", 0)??;
        keep("cow-none", self.order(parent, "rewrite", 0)??);
        keep("cow-process", self.order(parent, "cow-process", 0)??);
        // This checks that the child's writes were its own, and makes the pages writable again.
        self.order(parent, "rewrite", 0)??;
        if let Some(child) = parent.fork()? {
            keep("cow-vm", self.order(&*child, "rewrite", 0)??);
        }
        self.order(parent, "rewrite", 0)?.map(drop)
    }

    /// The inner error says why the workload cannot be run there. `peer` is a port of the host's.
    fn order(&self, worker: &dyn Instance, name: &str, peer: u16) -> Result<Result<Done>> {
        let Sandboxes { duration, size, connections, .. } = self.stage.args;
        let is_in_vm = self.place.system().is_vm() && worker.port() != self.outside.port();
        let (ns, mib, by_gateway) = (duration.as_nanos(), size >> 20, u8::from(is_in_vm));
        let path = format!("/run/{name}/{ns}/{mib}/{peer}/{connections}/{by_gateway}");
        let response = get(self.stage, worker, &path)?;
        let words = String::from_utf8_lossy(&response.body);
        match response.status {
            200 => {
                let done: Done = response.json()?;
                ensure!(done.count > 0 && done.ns > 0, "the worker did nothing: {words}");
                Ok(Ok(done))
            }
            501 => Ok(Err(anyhow!("{words}"))),
            _ => bail!("{words}"),
        }
    }
}

impl Done {
    fn sample(&self, measure: Measure) -> Sample {
        let (count, ns) = (self.count as f64, self.ns as f64);
        let mut sample = Sample::new(if measure == Time { ns / count } else { count / ns * 1e9 });
        sample.count(if measure == Throughput { "moved_bytes" } else { "operations" }, self.count);
        sample.details.insert("elapsed_ms", ns / 1e6);
        sample
    }
}

//! The workloads that the worker server runs and times by itself: system calls, files, disks,
//! network, allocation, arithmetic, HTTP and copy-on-write. Each round starts a new instance in
//! each place.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{Instance, PausedInstance, Place, Testbed, get, rounds};
use crate::report::Measure::{self, Flops, Rate, Throughput, Time};
use crate::report::{Case, Sample, Samples};
use crate::sandbox::args::{GuestBench, Workload};

/// Each case's workload, the name by which the worker knows the case, and what the case measures.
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

/// The worker's reply: how many operations or bytes it completed, and in how many nanoseconds.
#[derive(Deserialize)]
struct WorkerResult {
    count: u64,
    ns: u64,
}

/// One round of all selected cases in one place.
struct PlaceRun<'a> {
    testbed: &'a Testbed<'a>,
    place: &'a dyn Place,
    /// A worker that runs on the host, and is the other end of all network traffic.
    host_worker: &'a dyn Instance,
}

pub fn is_any_selected(args: &GuestBench) -> bool {
    args.has(Workload::Cow) || CASES.iter().any(|&(workload, ..)| args.has(workload))
}

pub fn run(testbed: &Testbed, places: &[PausedInstance], samples: &mut Samples) -> Result<()> {
    if !is_any_selected(testbed.args) {
        return Ok(());
    }
    let host = testbed.on_host();
    let host_worker = host.start(&testbed.root.worker, None)?;
    rounds(testbed, "loops and transfers", || {
        places.iter().try_for_each(|&PausedInstance { place, .. }| {
            PlaceRun { testbed, place, host_worker: &*host_worker }.run(samples)
        })
    })
}

impl PlaceRun<'_> {
    fn run(&self, samples: &mut Samples) -> Result<()> {
        let Self { testbed, place, host_worker } = *self;
        let no_network = testbed.context.no_network.as_ref().filter(|_| place.system().is_vm());
        let needs_network = testbed.args.has(Workload::Net) && no_network.is_none();
        let mut instance =
            place.start(&testbed.root.worker, needs_network.then(|| host_worker.port()))?;
        for &(workload, name, measure) in CASES.iter().filter(|case| testbed.args.has(case.0)) {
            let case = Case::of(place.system(), name);
            let result = match (workload, no_network) {
                (Workload::Net, Some(why)) => Ok(Err(anyhow!("{why}"))),
                (Workload::Http, _) => self.run_case(host_worker, name, instance.port()),
                _ => self.run_case(&*instance, name, host_worker.port()),
            };
            let result = result.with_context(|| case.to_string())?;
            if let Some(result) = samples.or_skip(&case.to_string(), result) {
                samples.add(&case, measure, result.sample(measure));
            }
        }
        if testbed.args.has(Workload::Cow) {
            let failure = || format!("{}/cow", place.system());
            self.copy_on_write(&mut *instance, samples).with_context(failure)?;
        }
        Ok(())
    }

    /// Times a child's first write to each page of its parent's heap, after a process fork and
    /// after a VM fork. The same writes without a fork are the baseline.
    fn copy_on_write(&self, parent: &mut dyn Instance, samples: &mut Samples) -> Result<()> {
        let mut add = |name, result: Result<WorkerResult>| {
            let case = Case::of(self.place.system(), name);
            if let Some(result) = samples.or_skip(&case.to_string(), result) {
                samples.add(&case, Time, result.sample(Time));
            }
        };
        self.run_case(parent, "fill", 0)??;
        add("cow-none", self.run_case(parent, "rewrite", 0)?);
        add("cow-process", self.run_case(parent, "cow-process", 0)?);
        // This checks that the child's writes were its own, and makes the pages writable again.
        self.run_case(parent, "rewrite", 0)??;
        if let Some(child) = parent.fork()? {
            add("cow-vm", self.run_case(&*child, "rewrite", 0)?);
        }
        // This checks that the VM child's writes did not reach the parent.
        self.run_case(parent, "rewrite", 0)?.map(drop)
    }

    /// Has `worker` run one case, whose traffic goes to `host_port` on the host. The inner error
    /// says why the case cannot run in that place.
    fn run_case(
        &self,
        worker: &dyn Instance,
        name: &str,
        host_port: u16,
    ) -> Result<Result<WorkerResult>> {
        let GuestBench { duration, size, connections, .. } = self.testbed.args;
        let is_in_vm = self.place.system().is_vm() && worker.port() != self.host_worker.port();
        let (ns, mib, by_gateway) = (duration.as_nanos(), size >> 20, u8::from(is_in_vm));
        let path = format!("/run/{name}/{ns}/{mib}/{host_port}/{connections}/{by_gateway}");
        let response = get(self.testbed, worker, &path)?;
        let body = String::from_utf8_lossy(&response.body);
        match response.status {
            200 => {
                let result: WorkerResult = response.json()?;
                ensure!(result.count > 0 && result.ns > 0, "the worker did nothing: {body}");
                Ok(Ok(result))
            }
            501 => Ok(Err(anyhow!("{body}"))),
            _ => bail!("{body}"),
        }
    }
}

impl WorkerResult {
    fn sample(&self, measure: Measure) -> Sample {
        let (count, ns) = (self.count as f64, self.ns as f64);
        let mut sample = Sample::new(if measure == Time { ns / count } else { count / ns * 1e9 });
        sample.count(if measure == Throughput { "moved_bytes" } else { "operations" }, self.count);
        sample.details.insert("elapsed_ms", ns / 1e6);
        sample
    }
}

//! The command line of `mvm bench guest`. Doc comments here are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use mvm_wire::units::{parse_duration, parse_memory};

use crate::args::{count, up_to};
use crate::report::System;

#[derive(Debug, Args)]
pub struct GuestBench {
    /// What to run [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    workloads: Vec<Workload>,
    /// Where to run it [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    places: Vec<System>,
    /// How many rounds to keep
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count())]
    pub(crate) runs: usize,
    /// How many Go or Node servers to start at the same moment
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,10,50,100")]
    #[arg(value_parser = up_to(1000))]
    pub(crate) bursts: Vec<usize>,
    /// How many instances idle side by side
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = up_to(1000))]
    pub(crate) instances: usize,
    /// How many connections carry the HTTP load
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = up_to(256))]
    pub(crate) connections: usize,
    /// How long each loop, load or idle spell lasts
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    pub(crate) duration: Duration,
    /// The size of a block or network transfer, and of the heap that is forked
    #[arg(long, value_name = "SIZE", default_value = "64", value_parser = parse_memory)]
    pub(crate) size: u64,
    /// Each VM's memory
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = parse_memory)]
    pub(crate) memory: u64,
    /// The VMs' kernel [default: the distribution's]
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// For the unikernels: a folder with the `kernel.img`, `boot.img` and `mkfs` of Nanos
    #[arg(long, value_name = "DIR")]
    pub(crate) nanos: Option<PathBuf>,
    /// Keep the compiled Go server in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    pub(crate) cache: Option<PathBuf>,
    /// How long an instance may take to start or to reply
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    pub(crate) timeout: Duration,
    /// Write the report as JSON, and its plots as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Workload {
    Boot,
    Go,
    Node,
    Idle,
    Syscall,
    File,
    Block,
    Net,
    Alloc,
    Matrix,
    Http,
    Cow,
}

impl GuestBench {
    pub(crate) fn has(&self, workload: Workload) -> bool {
        self.workloads.is_empty() || self.workloads.contains(&workload)
    }

    pub(crate) fn has_place(&self, place: System) -> bool {
        self.places.is_empty() || self.places.contains(&place)
    }

    /// Refuses combinations of flags that cannot work.
    pub(crate) fn check(&self) -> Result<()> {
        let [size, memory] = [self.size, self.memory].map(|bytes| bytes >> 20);
        ensure!(size > 0, "--size must be at least 1 MiB");
        // A child's copy doubles the heap, and the guest needs room of its own.
        let has_vm = self.places.is_empty() || self.places.iter().any(|place| place.is_vm());
        ensure!(
            !(has_vm && self.has(Workload::Cow)) || size <= memory / 4,
            "a heap of {size} MiB needs a --memory of {} MiB, or lower --size",
            size * 4
        );
        ensure!(self.duration < self.timeout, "--duration must be shorter than --timeout");
        Ok(())
    }

    /// Describes the size of the load, for the report.
    pub(crate) fn sizes(&self) -> String {
        let Self { duration, size, connections, instances, .. } = self;
        let size = size >> 20;
        format!(
            "loops of {duration:?}, transfers and heaps of {size} MiB, \
             {connections} connections, {instances} idle instances"
        )
    }
}

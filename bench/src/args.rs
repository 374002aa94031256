//! The command line of `mvm bench`. Doc comments on commands and flags are the `--help` text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context as _;
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args, Command, FromArgMatches, Subcommand, ValueEnum};
use mvm_wire::units::{parse_duration, parse_memory};
use regex::Regex;

use crate::all::AllBench;
use crate::apps::AppsBench;
use crate::devices::DeviceBench;
use crate::e2b::E2bBench;
use crate::router::RouterBench;
use crate::sandbox::GuestBench;

#[derive(Debug, Subcommand)]
pub enum Bench {
    /// Run every benchmark that has a target, and print one table of ratios and targets
    All(Box<AllBench>),
    #[command(flatten)]
    Snapshots(Box<SnapshotBench>),
    /// Run the same workloads in Linux VMs, unikernels, gVisor, runc and plain processes
    Guest(Box<GuestBench>),
    /// Time restores of Python with NumPy, Node and Redis until their first reply
    Apps(Box<AppsBench>),
    /// Measure a Linux guest's disk, network and vsock, with the exits and system calls they cost
    Devices(Box<DeviceBench>),
    /// Time requests to a service, straight and through a router
    Router(RouterBench),
    /// Time a new sandbox and its first command, through E2B's SDK and through mvm's API
    E2b(E2bBench),
}

// The benchmarks of snapshots, which share a guest and a request. A doc comment would become help.
#[derive(Debug, Subcommand)]
pub enum SnapshotBench {
    /// Time restores until the guest runs, and until its first reply
    Restore(Restore),
    /// Time many restores at once, from the start of their processes until all have replied
    Burst(Burst),
    /// Time a VM's first snapshot, its later ones and the request after each, and count stored bytes
    Snapshot(SnapshotArgs),
    /// Time forks of a running VM, also against the size of its memory
    Fork(Fork),
    /// Time takes from a pool until the first reply, with and without warming
    Pool(Pool),
    /// Measure the memory of many clones that have each answered a request
    Density(Density),
    /// Time wakes beside restores until the first reply, and measure what sleeping VMs cost the daemon
    Sleep(Sleep),
    /// Time list, gc and create in stores with few snapshots and with many
    Store(StoreBench),
    /// Time reads from a shared cache whose servers are healthy, and with one that is slow
    Cache(Cache),
}

#[derive(Debug, Args)]
pub struct Restore {
    /// Run only these of the cases that have no flag of their own [default: all]
    #[arg(long, value_name = "CASE,...", value_delimiter = ',')]
    pub(crate) cases: Vec<RestoreCase>,
    /// Do not record a working set first
    #[arg(long)]
    pub(crate) no_record: bool,
    /// Also restore an encrypted copy with a new handler
    #[arg(long)]
    pub(crate) encrypted: bool,
    /// Also restore with an empty cache from this store, like s3://bucket/prefix
    ///
    /// The snapshot is copied there. Its name is removed afterwards, and `mvm store gc` frees its data.
    #[arg(long, value_name = "URL", value_parser = parse_s3)]
    pub(crate) s3: Option<String>,
    /// Hold each request to S3 back for this long, like 20ms. It needs an http:// AWS_ENDPOINT_URL
    #[arg(long, value_name = "TIME", requires = "s3", value_parser = parse_delay)]
    pub(crate) delay: Option<Duration>,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum RestoreCase {
    Resident,
    ResidentSpare,
    ResidentCopy,
    Cold,
    Uffd,
    UnderFirecracker,
}

#[derive(Debug, Args)]
pub struct Burst {
    /// How many restores to ask for at once, in place of --concurrency
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count())]
    #[arg(conflicts_with = "concurrency")]
    pub(crate) count: usize,
    /// Do not record a working set first
    #[arg(long, conflicts_with = "copy_working_set")]
    pub(crate) no_record: bool,
    /// Give each clone a copy of the working set, rather than mapping the shared pages
    #[arg(long)]
    pub(crate) copy_working_set: bool,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct SnapshotArgs {
    /// Also take a first snapshot of the same witness at these memory sizes, or at none
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_vm_size)]
    #[arg(num_args = 0..=1, default_value = "4G,16G,64G", conflicts_with = "own")]
    pub(crate) sizes: Vec<u64>,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Fork {
    /// Also fork the witness at these memory sizes, with a heap of half of each, or at none
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_vm_size)]
    #[arg(num_args = 0..=1, default_value = "256,512,1G,2G", conflicts_with = "own")]
    pub(crate) sizes: Vec<u64>,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Pool {
    /// Do not record a working set first
    #[arg(long)]
    pub(crate) no_record: bool,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Density {
    /// How many clones to keep at once
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = count())]
    pub(crate) count: usize,
    /// Do not record a working set first
    #[arg(long)]
    pub(crate) no_record: bool,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Sleep {
    /// How many VMs to keep asleep at once
    #[arg(long, value_name = "N", default_value_t = 10_000, conflicts_with = "firecracker")]
    #[arg(value_parser = count())]
    pub(crate) count: usize,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct StoreBench {
    /// How many snapshots each store holds. The first is what the others are compared with
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "100,1000", value_parser = count())]
    #[arg(conflicts_with_all = ["firecracker", "concurrency"])]
    pub(crate) counts: Vec<usize>,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Cache {
    /// The store behind the cache, like s3://bucket/prefix
    #[arg(long, value_name = "URL", value_parser = parse_s3, conflicts_with = "firecracker")]
    pub(crate) s3: String,
    /// Five or more Valkey or Redis servers
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', required = true)]
    pub(crate) servers: Vec<String>,
    /// How much slower the first of them is made
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_delay)]
    pub(crate) delay: Duration,
    #[command(flatten)]
    pub(crate) common: Common,
}

#[derive(Debug, Args)]
pub struct Common {
    /// How many rounds to keep [default: 15, or 5 for snapshot, 3 for burst and 1 for density]
    #[arg(long, value_name = "N", value_parser = count())]
    pub(crate) runs: Option<usize>,
    /// How many calls to make at the same moment. Each gives a sample
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    pub(crate) concurrency: usize,
    /// How long a guest may take to start or to reply
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    pub(crate) timeout: Duration,
    /// Write the report as JSON, and its plots as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
    /// Compare with the `firecracker` and `uffd_on_demand_handler` in DIR or DIR/examples
    #[arg(long, value_name = "DIR", conflicts_with_all = ["snapshot", "http", "command"])]
    pub(crate) firecracker: Option<PathBuf>,
    /// Measure this `mvm` executable and the programs beside it, such as an older build
    #[arg(long, value_name = "FILE")]
    pub(crate) program: Option<PathBuf>,
    /// Drop the snapshots' files from the page cache before each sample
    #[arg(long)]
    pub(crate) cold_page_cache: bool,
    #[command(flatten)]
    pub(crate) guest: GuestArgs,
    #[command(flatten)]
    pub(crate) request: RequestArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Guest (by default the built-in witness, which checks its memory)")]
#[command(group(ArgGroup::new("own").args(["kernel", "snapshot"]).requires("request")))]
pub(crate) struct GuestArgs {
    /// The guest's memory
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = parse_memory)]
    pub memory: u64,
    /// How much of it the witness fills
    #[arg(long, value_name = "SIZE", default_value = "256", value_parser = parse_memory)]
    #[arg(conflicts_with = "own")]
    pub heap: u64,
    /// How much of that a request touches
    #[arg(long, value_name = "SIZE", default_value = "32", value_parser = parse_memory)]
    #[arg(conflicts_with = "own")]
    pub hot: u64,
    /// Boot this kernel instead
    #[arg(long, value_name = "FILE", requires = "ready_line")]
    pub kernel: Option<PathBuf>,
    /// The kernel's initramfs
    #[arg(long, value_name = "FILE", requires = "kernel")]
    pub initrd: Option<PathBuf>,
    /// More for the kernel's command line
    #[arg(long, value_name = "TEXT", requires = "kernel")]
    pub cmdline: Option<String>,
    /// The console line with which the kernel's guest says that it is ready
    #[arg(long, value_name = "REGEX", requires = "kernel")]
    pub ready_line: Option<Regex>,
    /// Use a copy of this snapshot from your store instead
    #[arg(long, value_name = "NAME")]
    #[arg(conflicts_with_all = ["memory", "initrd", "cmdline", "ready_line"])]
    pub snapshot: Option<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Request (by default the witness's `r`)")]
#[command(group(ArgGroup::new("request").args(["send", "http", "command"])))]
pub(crate) struct RequestArgs {
    /// Type this line on the console
    #[arg(long, value_name = "TEXT", requires = "expect", allow_hyphen_values = true)]
    pub send: Option<String>,
    /// The console line that completes the reply
    #[arg(long, value_name = "REGEX", requires = "send", conflicts_with_all = ["http", "command"])]
    pub expect: Option<Regex>,
    /// Get this page from the guest, like 8000/health
    #[arg(long, value_name = "PORT/PATH", requires = "own", value_parser = parse_port_and_path)]
    pub http: Option<(u16, String)>,
    /// Run this command in the guest
    #[arg(last = true, value_name = "CMD", requires = "own")]
    pub command: Vec<String>,
}

impl Bench {
    /// Parses the words that follow `mvm bench`, for a benchmark that runs another.
    pub(crate) fn parse(words: Vec<OsString>) -> anyhow::Result<Self> {
        let command = Self::augment_subcommands(Command::new("bench").no_binary_name(true));
        let matches = command.try_get_matches_from(words).context("its command line is refused")?;
        Ok(Self::from_arg_matches(&matches)?)
    }
}

impl SnapshotBench {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Restore(_) => "restore",
            Self::Burst(_) => "burst",
            Self::Snapshot(_) => "snapshot",
            Self::Fork(_) => "fork",
            Self::Pool(_) => "pool",
            Self::Density(_) => "density",
            Self::Sleep(_) => "sleep",
            Self::Store(_) => "store",
            Self::Cache(_) => "cache",
        }
    }

    pub(crate) fn common(&self) -> &Common {
        match self {
            Self::Restore(Restore { common, .. })
            | Self::Burst(Burst { common, .. })
            | Self::Snapshot(SnapshotArgs { common, .. })
            | Self::Store(StoreBench { common, .. })
            | Self::Cache(Cache { common, .. })
            | Self::Fork(Fork { common, .. })
            | Self::Pool(Pool { common, .. })
            | Self::Sleep(Sleep { common, .. })
            | Self::Density(Density { common, .. }) => common,
        }
    }

    /// Returns `--runs`, or this benchmark's default number of rounds.
    pub(crate) fn runs(&self) -> usize {
        self.common().runs.unwrap_or(match self {
            Self::Density(_) => 1,
            Self::Burst(_) => 3,
            Self::Snapshot(_) => 5,
            _ => 15,
        })
    }

    /// Says whether a working set is recorded before the first sample.
    pub(crate) fn records_working_set(&self) -> bool {
        match self {
            Self::Restore(Restore { no_record, .. })
            | Self::Burst(Burst { no_record, .. })
            | Self::Pool(Pool { no_record, .. })
            | Self::Density(Density { no_record, .. }) => !no_record,
            Self::Sleep(_) => true,
            Self::Snapshot(_) | Self::Fork(_) | Self::Store(_) | Self::Cache(_) => false,
        }
    }
}

pub(crate) fn count() -> RangedU64ValueParser<usize> {
    up_to(100_000)
}

pub(crate) fn up_to(limit: u64) -> RangedU64ValueParser<usize> {
    (1..=limit).into()
}

pub(crate) fn parse_s3(text: &str) -> Result<String, &'static str> {
    text.starts_with("s3://").then(|| text.to_owned()).ok_or("write it like s3://bucket/prefix")
}

/// Parses a delay, which unlike other durations may be zero.
fn parse_delay(text: &str) -> Result<Duration, String> {
    if matches!(text, "0" | "0s" | "0ms") { Ok(Duration::ZERO) } else { parse_duration(text) }
}

fn parse_port_and_path(text: &str) -> Result<(u16, String), &'static str> {
    let (port, path) = text.split_once('/').unwrap_or((text, ""));
    Ok((port.parse().map_err(|_| "write it like 8000/health")?, format!("/{path}")))
}

/// Parses a memory size, and refuses one that no VM can have before any benchmark has run.
pub(crate) fn parse_vm_size(text: &str) -> Result<u64, String> {
    let size = Some(parse_memory(text)?).filter(|&size| size <= 256 << 30);
    size.ok_or_else(|| "a VM has at most 256 GiB".to_owned())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn parse(line: &str) -> Result<SnapshotBench, clap::Error> {
        let command =
            SnapshotBench::augment_subcommands(Command::new("bench").no_binary_name(true));
        SnapshotBench::from_arg_matches(&command.try_get_matches_from(line.split(' '))?)
    }

    #[test]
    fn each_kind_of_guest_is_taken_with_its_request() {
        for line in [
            "restore",
            "restore --s3 s3://bucket/prefix --delay 0",
            "snapshot --send v --expect OK --firecracker dir",
            "fork --kernel k --memory 1G --ready-line up --send x --expect y",
            "pool --snapshot app --http 8000/health",
            "density --snapshot app -- python3 -V",
        ] {
            parse(line).unwrap();
        }
    }

    #[test]
    fn flags_that_would_be_ignored_are_refused() {
        for line in [
            "restore --runs 0",
            "restore --delay 20ms",
            "restore --s3 folder",
            "restore --http 80",
            "restore --snapshot app",
            "restore --snapshot app --http 80 --memory 1G",
            "restore --snapshot app --http 80 --initrd file",
            "restore --snapshot app --http 80 --expect y",
            "restore --snapshot app --http 80 -- true",
            "restore --snapshot app --send x --expect y --firecracker dir",
            "restore --kernel k --send x --expect y",
            "fork --snapshot app --http 80 --sizes 1G",
            "snapshot --snapshot app --http 80 --sizes 1G",
            "burst --count 5 --concurrency 2",
            "snapshot --sizes 4G,257G",
            "burst --no-record --copy-working-set",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }

    #[test]
    fn sizes_may_be_none() {
        let sizes = |line| match parse(line).unwrap() {
            SnapshotBench::Snapshot(args) => args.sizes,
            other => panic!("{other:?}"),
        };
        assert_eq!(sizes("snapshot"), [4 << 30, 16 << 30, 64 << 30]);
        assert_eq!(sizes("snapshot --sizes 1G,2G"), [1 << 30, 2 << 30]);
        assert!(sizes("snapshot --sizes --runs 1").is_empty());
    }

    #[test]
    fn a_page_is_a_port_and_a_path() {
        assert_eq!(parse_port_and_path("8000/a/b?c"), Ok((8000, "/a/b?c".to_owned())));
        assert_eq!(parse_port_and_path("80"), Ok((80, "/".to_owned())));
        assert!(parse_port_and_path("/health").is_err());
    }
}

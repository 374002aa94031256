//! The command line of `mvm bench apps`. Doc comments here are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use mvm_wire::units::parse_duration;

use crate::args::count;

#[derive(Debug, Args)]
pub struct AppsBench {
    /// Which applications to restore [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    apps: Vec<App>,
    /// How many rounds to keep
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count())]
    pub(super) runs: usize,
    /// Compare with the `firecracker` in DIR
    #[arg(long, value_name = "DIR")]
    pub(super) firecracker: Option<PathBuf>,
    /// Measure this `mvm` executable and the programs beside it, such as an older build
    #[arg(long, value_name = "FILE")]
    pub(super) program: Option<PathBuf>,
    /// The guests' kernel [default: the distribution's]
    #[arg(long, value_name = "FILE")]
    pub(super) kernel: Option<PathBuf>,
    /// Keep the guests in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    pub(super) cache: Option<PathBuf>,
    /// Only build the guests into --cache, which is quicker outside the lab
    #[arg(long, requires = "cache", conflicts_with_all = ["runs", "firecracker", "program", "kernel"])]
    pub(super) build_only: bool,
    /// How long a guest may take to start or to reply
    #[arg(long, value_name = "TIME", default_value = "4m", value_parser = parse_duration)]
    pub(super) timeout: Duration,
    /// Write the report as JSON, and its plots as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum App {
    Python,
    Node,
    Redis,
}

impl AppsBench {
    /// Returns each chosen application once.
    pub(super) fn apps(&self) -> impl Iterator<Item = App> {
        let all = App::value_variants().iter().copied();
        all.filter(|app| self.apps.is_empty() || self.apps.contains(app))
    }
}

impl App {
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Node => "node",
            Self::Redis => "redis",
        }
    }
}

//! The benchmarks that `mvm bench all` runs, each given as the command line that a user would type.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use anyhow::{Result, bail};

use super::args::{AllBench, Group};
use super::figures::{Figures, Missing};
use super::lab;
use crate::{Bench, Context, Lab, Results, memory, print_status, scratch};

pub const S3_DELAY_MS: u32 = 20;
const LAB_TIMEOUT: Duration = Duration::from_secs(240);

/// One run of one benchmark. A step that fails loses only the rows that need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Restore,
    /// Restores from S3, in turn with the cold restores that they are compared with.
    S3,
    Burst,
    Snapshot,
    /// The snapshots of the `--older` build.
    OlderSnapshot,
    /// One restore whose request touches next to nothing.
    Fetch,
    Fork,
    Pool,
    Density,
    Sleep,
    Router,
    Apps,
    Devices,
}

impl Step {
    pub(super) fn group(self) -> Group {
        match self {
            Self::Restore => Group::Restore,
            Self::S3 => Group::S3,
            Self::Burst => Group::Burst,
            Self::Snapshot | Self::OlderSnapshot | Self::Fetch => Group::Snapshot,
            Self::Fork => Group::Fork,
            Self::Pool => Group::Pool,
            Self::Density => Group::Density,
            Self::Sleep => Group::Sleep,
            Self::Router => Group::Router,
            Self::Apps => Group::Apps,
            Self::Devices => Group::Devices,
        }
    }

    /// Returns the name that the step's files in `--output` start with.
    pub fn name(self) -> String {
        match self {
            Self::OlderSnapshot => "older-snapshot".to_owned(),
            Self::Fetch => "fetch".to_owned(),
            _ => self.group().name(),
        }
    }

    /// Runs the step, and writes its report and plots into `--output`.
    pub fn run(self, args: &AllBench, context: &Context) -> Result<Figures, Missing> {
        let needs_lab = matches!(self, Self::Apps | Self::Devices);
        let in_lab = match &context.lab {
            Lab::Missing(reason) if needs_lab => return Err(Missing::NotRun(reason.clone())),
            lab => needs_lab && *lab == Lab::Available,
        };
        let timeout = args.timeout.or((in_lab || context.is_emulated).then_some(LAB_TIMEOUT));
        let words = self.command_line(args, timeout)?;
        if in_lab {
            let room = memory::check_room("the lab and its guests", lab::MEMORY_BYTES);
            room.map_err(|error| Missing::NotRun(error.to_string()))?;
        }
        print_status(format_args!("\n== mvm bench {}", words.join(" ".as_ref()).display()));
        let figures = match timeout.filter(|_| in_lab) {
            Some(timeout) => self.run_in_lab(words, args, timeout, context),
            None => self.run_here(words, args, context),
        };
        figures
            .inspect_err(|error| print_status(format_args!("Failed: {error:#}")))
            .map_err(|error| Missing::Failed(format!("{error:#}")))
    }

    fn run_in_lab(
        self,
        mut words: Vec<OsString>,
        args: &AllBench,
        timeout: Duration,
        context: &Context,
    ) -> Result<Figures> {
        let guests = scratch::create()?;
        if self == Self::Apps {
            // Finding and packing the applications takes seconds here, and minutes in the lab.
            let cache = ["--cache=".as_ref(), guests.path().as_os_str()].join(OsStr::new(""));
            let build = vec!["apps".into(), "--build-only".into(), cache.clone()];
            crate::run(Bench::parse(build)?, context.clone())?;
            words.push(cache);
        }
        lab::run(&words, args.output.as_deref(), guests.path(), timeout, context)
    }

    fn run_here(self, words: Vec<OsString>, args: &AllBench, context: &Context) -> Result<Figures> {
        let Results::Series(report) = crate::run(Bench::parse(words)?, context.clone())? else {
            bail!("a step cannot be `mvm bench all`");
        };
        args.output.iter().try_for_each(|folder| report.save_as(folder, &self.name()))?;
        Ok(serde_json::from_value(serde_json::to_value(report)?)?)
    }

    /// Returns the words after `mvm bench`, or the flag that the step lacks.
    fn command_line(
        self,
        args: &AllBench,
        timeout: Option<Duration>,
    ) -> Result<Vec<OsString>, Missing> {
        let lacks = |flag| Missing::NotRun(format!("it needs {flag}"));
        let workload = &args.workload;
        let mib = |bytes: &u64| (bytes >> 20).to_string();
        let fixed = match self {
            Self::Restore => "restore --cases resident,resident-spare,cold --encrypted".to_owned(),
            Self::S3 => format!("restore --cases cold --delay {S3_DELAY_MS}ms"),
            Self::Burst => format!("burst --count {}", workload.burst),
            Self::Snapshot => {
                format!(
                    "snapshot --sizes {}",
                    Vec::from_iter(workload.sizes.iter().map(mib)).join(",")
                )
            }
            Self::OlderSnapshot => "snapshot --sizes".to_owned(),
            Self::Fetch => "restore --cases cold --no-record --send p --expect ^OK".to_owned(),
            Self::Fork => "fork --sizes".to_owned(),
            Self::Density => format!("density --count {}", workload.clones),
            Self::Sleep => format!("sleep --count {}", workload.sleepers),
            Self::Pool | Self::Router | Self::Apps | Self::Devices => self.name(),
        };
        let mut words: Vec<OsString> = fixed.split(' ').map(OsString::from).collect();
        // With `=`, a value stays a value even if it starts with a dash.
        let mut flag = |name: &str, value: Option<OsString>| {
            words.extend(value.map(|value| [format!("--{name}").into(), value].join("=".as_ref())));
        };
        match self {
            Self::S3 => flag("s3", Some(args.s3.clone().ok_or_else(|| lacks("--s3"))?.into())),
            Self::OlderSnapshot => {
                flag("program", Some(args.older.clone().ok_or_else(|| lacks("--older"))?.into()));
            }
            Self::Fetch | Self::Sleep | Self::Router => {}
            _ => flag("firecracker", args.firecracker.clone().map(Into::into)),
        }
        if matches!(self, Self::Apps | Self::Devices) {
            flag("kernel", args.kernel.clone().map(Into::into));
        } else if self != Self::Router {
            flag("memory", Some(mib(&workload.memory).into()));
            flag("heap", Some(mib(&workload.heap).into()));
            flag("hot", Some(mib(&workload.hot).into()));
        }
        let runs = match self {
            // Sizes do not differ between rounds.
            Self::Fetch | Self::Density => Some(1),
            // These samples differ by more than the margins of their targets.
            Self::Restore | Self::Sleep => args.runs.or(Some(41)),
            Self::Devices => args.runs.or(Some(15)),
            _ => args.runs,
        };
        flag("runs", runs.map(|runs| runs.to_string().into()));
        flag("timeout", timeout.map(|time| format!("{}ms", time.as_millis()).into()));
        Ok(words)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::all::rows;

    pub fn all_with(flags: &[&str]) -> AllBench {
        match Bench::parse(["all"].iter().chain(flags).map(OsString::from).collect()).unwrap() {
            Bench::All(args) => *args,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn each_step_is_a_command_line_that_its_benchmark_takes() {
        let flags = ["--firecracker=-a b", "--s3=s3://b/p", "--older=x", "--kernel=k", "--runs=2"];
        let args = all_with(&flags);
        for row in rows::chosen(&args) {
            for source in row.over.iter().chain([&row.of]) {
                let words = source.step.command_line(&args, Some(LAB_TIMEOUT)).unwrap();
                Bench::parse(words).unwrap();
            }
        }
        let Bench::Snapshots(kind) =
            Bench::parse(Step::Fork.command_line(&args, None).unwrap()).unwrap()
        else {
            panic!("a fork is a benchmark of snapshots");
        };
        assert_eq!((kind.common().firecracker.clone(), kind.runs()), (Some("-a b".into()), 2));
    }
}

//! `mvm bench all`: runs each benchmark that has targets, and sets its figures beside them.

mod args;
mod figures;
mod lab;
mod rows;
mod steps;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use self::args::AllBench;
use self::figures::Missing;
use self::rows::{RowSpec, Source};
use crate::firecracker::Firecracker;
use crate::guest::{Guest, Kernel};
use crate::report::{Figure, Host, Row, TargetReport, Verdict};
use crate::wait::WaitLimit;
use crate::{Context, scratch};

/// How long Firecracker may take to print its version.
const VERSION_TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(args: &AllBench, context: &Context) -> Result<TargetReport> {
    let wait_limit = WaitLimit::new(VERSION_TIMEOUT, context.stop.clone());
    let (guest, host) = describe(args, context, wait_limit.clone())?;
    // A step runs when a row first needs it, and only then.
    let mut results = HashMap::new();
    let mut find = |source: &Source| {
        if args.firecracker.is_none() && source.series.starts_with("firecracker/") {
            return Err(Missing::NotRun("it needs --firecracker".to_owned()));
        }
        let figures = results.entry(source.step).or_insert_with(|| source.step.run(args, context));
        figures.as_ref().map_err(Clone::clone)?.find(source)
    };
    let mut rows = Vec::new();
    for spec in rows::chosen(args) {
        rows.push(fill_in(&spec, &mut find));
        // An interruption makes a step fail, and must end the others too.
        wait_limit.start().check()?;
    }
    Ok(TargetReport::new(guest, host, rows))
}

/// Describes the guest and the host. It also checks the arguments that every step would refuse.
fn describe(args: &AllBench, context: &Context, wait_limit: WaitLimit) -> Result<(String, Host)> {
    for file in args.older.iter().chain(&args.kernel) {
        ensure!(file.is_file(), "there is no file {}", file.display());
    }
    let (scratch, workload) = (scratch::create()?, &args.workload);
    let witness = Kernel::witness(scratch.path(), workload.memory, workload.heap, workload.hot)?;
    let version = |build| Firecracker::find(build, scratch.path(), wait_limit)?.version();
    let firecracker = args.firecracker.as_deref().map(version).transpose()?;
    let host = Host::describe(context.is_emulated, env!("CARGO_PKG_VERSION").into(), firecracker);
    Ok((Guest::Kernel(witness).to_string(), host))
}

/// Makes a row from the figures that `find` has. mvm's figure is shown even if the other is missing.
fn fill_in(spec: &RowSpec, mut find: impl FnMut(&Source) -> Result<Figure, Missing>) -> Row {
    let (of, over) = (find(&spec.of), spec.over.as_ref().map(find).transpose());
    let needs_both = spec.target.is_some_and(|target| target.is_relative());
    let (verdict, reason) = match (&of, &over) {
        (Err(Missing::Failed(error)), _) | (Ok(_), Err(Missing::Failed(error))) => {
            (Verdict::Failed, Some(error.clone()))
        }
        (Err(Missing::NotRun(reason)), _) => (Verdict::NotRun, Some(reason.clone())),
        (_, Err(Missing::NotRun(reason))) if needs_both => (Verdict::NotRun, Some(reason.clone())),
        // Noise can make a difference of two times negative, and no share of that is a target.
        (_, Ok(Some(over))) if needs_both && over.value < 0.0 => {
            (Verdict::NotRun, Some("the compared figure is below zero, so it is noise".to_owned()))
        }
        (Ok(of), over) => {
            let over = over.as_ref().ok().and_then(|over| Some(over.as_ref()?.value));
            let verdict = match spec.target.map(|target| target.is_met(of.value, over)) {
                Some(true) => Verdict::Met,
                Some(false) => Verdict::Missed,
                None => Verdict::Reported,
            };
            (verdict, None)
        }
    };
    let (of, over) = (of.ok(), over.ok().flatten());
    let both = of.as_ref().zip(over.as_ref()).filter(|(_, over)| over.value > 0.0);
    Row {
        group: spec.group.name(),
        title: spec.title.clone(),
        ratio: both.map(|(of, over)| of.value / over.value),
        of,
        over,
        target: spec.target,
        verdict,
        reason,
    }
}

#[cfg(test)]
mod tests {
    use super::steps::tests::all_with;
    use super::*;
    use crate::report::Unit;

    /// Fills in the row `title`, with `ours` for its first figure and `theirs` for its second.
    fn row(title: &str, ours: Result<f64, Missing>, theirs: Result<f64, Missing>) -> Row {
        let specs = rows::chosen(&all_with(&[]));
        let spec = specs.iter().find(|spec| spec.title.starts_with(title)).unwrap();
        fill_in(spec, |source| {
            let value = if std::ptr::eq(source, &spec.of) { &ours } else { &theirs }.clone()?;
            let (report, series) = (source.step.name(), source.series.clone());
            Ok(Figure { report, series, value, unit: Unit::Ms, is_emulated: false })
        })
    }

    #[test]
    fn a_target_is_met_up_to_its_limit() {
        for (title, met, missed, theirs) in [
            ("First reply, base resident", 50.0, 50.1, 100.0),
            ("A burst", 200.0, 199.0, 100.0),
            ("First reply from S3", 170.0, 171.0, 100.0),
            ("Requests to S3", 25.0, 26.0, 100.0),
            ("Block reads of 4 KiB: exits", 0.0, 1.0, 0.0),
        ] {
            assert_eq!(row(title, Ok(met), Ok(theirs)).verdict, Verdict::Met, "{title}");
            assert_eq!(row(title, Ok(missed), Ok(theirs)).verdict, Verdict::Missed, "{title}");
        }
        let reply = row("Fork after `r`, first reply", Ok(9.0), Ok(3.0));
        assert_eq!((reply.verdict, reply.ratio), (Verdict::Reported, Some(3.0)));
    }

    #[test]
    fn a_missing_figure_keeps_the_other_and_is_never_met() {
        let (not_run, failed) = (Missing::NotRun("why".into()), Missing::Failed("how".into()));
        let alone = row("Restore until", Ok(1.0), Err(not_run.clone()));
        assert_eq!((alone.verdict, alone.reason.as_deref()), (Verdict::NotRun, Some("why")));
        assert_eq!((alone.of.unwrap().value, alone.ratio), (1.0, None));
        assert_eq!(row("Lost to refaults", Ok(1.0), Err(failed.clone())).verdict, Verdict::Failed);
        assert_eq!(
            row("Restore until", Err(failed), Err(not_run.clone())).verdict,
            Verdict::Failed
        );
        assert_eq!(row("Lost to refaults", Ok(-3.0), Ok(-2.0)).verdict, Verdict::NotRun);
        // This target is a size, so it needs no other figure.
        assert_eq!(row("Memory of each", Ok(1.0), Err(not_run)).verdict, Verdict::Met);
    }
}

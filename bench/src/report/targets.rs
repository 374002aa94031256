//! The result of `mvm bench all`: a table of figures beside their targets.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::text::{amount, number, table, table_with_header};
use super::{Host, Unit, target_plot, write_file};

/// The rows of one run. They serialize as the `--json` document, and display as a table.
#[derive(Debug, Serialize)]
pub struct TargetReport {
    kind: &'static str,
    pub(super) guest: String,
    pub(super) host: Host,
    pub(super) rows: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub group: String,
    pub title: String,
    /// mvm's figure, and the figure that it is compared with.
    pub of: Option<Figure>,
    pub over: Option<Figure>,
    pub ratio: Option<f64>,
    pub target: Option<Target>,
    pub verdict: Verdict,
    /// Why the row was not run, or how it failed.
    pub reason: Option<String>,
}

/// A median, and where it comes from.
#[derive(Debug, Serialize)]
pub struct Figure {
    /// The name of the report in `--output` that has the samples.
    pub report: String,
    pub series: String,
    pub value: f64,
    pub unit: Unit,
    pub is_emulated: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    RatioAtMost(f64),
    RatioAtLeast(f64),
    /// A limit on how far mvm's figure lies above the other, in their unit.
    ExcessAtMost(f64),
    /// A limit on mvm's figure itself, in its unit.
    AtMost(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// The row has no target.
    Reported,
    NotRun,
    Failed,
}

impl Target {
    /// Says whether the target means nothing without a second figure.
    pub fn is_relative(self) -> bool {
        !matches!(self, Self::AtMost(_))
    }

    pub fn is_met(self, ours: f64, theirs: Option<f64>) -> bool {
        self.limit(theirs).is_some_and(|limit| match self {
            Self::RatioAtLeast(_) => ours >= limit,
            _ => ours <= limit,
        })
    }

    /// Returns the value of mvm's figure that would just meet the target.
    pub(super) fn limit(self, theirs: Option<f64>) -> Option<f64> {
        match self {
            Self::RatioAtMost(ratio) | Self::RatioAtLeast(ratio) => Some(theirs? * ratio),
            Self::ExcessAtMost(excess) => Some(theirs? + excess),
            Self::AtMost(limit) => Some(limit),
        }
    }
}

impl Verdict {
    const ALL: [Self; 5] = [Self::Met, Self::Missed, Self::Reported, Self::NotRun, Self::Failed];

    fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "MISSED",
            Self::Reported => "no target",
            Self::NotRun => "not run",
            Self::Failed => "FAILED",
        }
    }
}

impl TargetReport {
    pub(crate) fn new(guest: String, host: Host, rows: Vec<Row>) -> Self {
        Self { kind: "all", guest, host, rows }
    }

    /// Says whether a benchmark ended with an error. A missed target is no failure.
    pub fn has_failure(&self) -> bool {
        self.rows.iter().any(|row| row.verdict == Verdict::Failed)
    }

    /// Writes the JSON document into `folder`, and the plot if any row has a ratio.
    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        write_file(folder, "all.json", serde_json::to_string_pretty(self)? + "\n")?;
        target_plot::draw(self)?.map_or(Ok(()), |svg| write_file(folder, "all-targets.svg", svg))
    }
}

impl Row {
    /// Returns the title, with a mark if the row was measured in the lab.
    pub(super) fn label(&self) -> String {
        let is_emulated = self.of.as_ref().is_some_and(|figure| figure.is_emulated);
        format!("{}{}", self.title, if is_emulated { " (EMULATED)" } else { "" })
    }

    fn cells(&self) -> [String; 7] {
        let (of, over) = (self.of.as_ref(), self.over.as_ref());
        let shown = |figure: &Figure| amount(figure.value, figure.unit);
        let in_unit = |value| of.map(|of| amount(value, of.unit));
        let ratio = match self.target {
            Some(Target::ExcessAtMost(_)) => of.zip(over).and_then(|(of, over)| {
                let sign = if of.value < over.value { "" } else { "+" };
                Some(format!("{sign}{}", in_unit(of.value - over.value)?))
            }),
            _ => self.ratio.map(number),
        };
        let target = self.target.and_then(|target| match target {
            Target::RatioAtMost(ratio) => Some(format!("<= {ratio}")),
            Target::RatioAtLeast(ratio) => Some(format!(">= {ratio}")),
            Target::ExcessAtMost(excess) => Some(format!("<= +{}", in_unit(excess)?)),
            Target::AtMost(limit) => Some(format!("<= {}", in_unit(limit)?)),
        });
        let compared = of.zip(over).filter(|(of, over)| of.series == over.series);
        let compared = match compared {
            Some((_, over)) => Some(over.report.clone()),
            None => over.map(|over| over.series.clone()),
        };
        let verdict = Some(self.verdict.name().to_owned());
        [Some(self.label()), of.map(shown), over.map(shown), compared, ratio, target, verdict]
            .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    }
}

impl fmt::Display for TargetReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = [
            ("Guest:", self.guest.clone()),
            ("Host:", self.host.summary()),
            ("Versions:", self.host.versions()),
        ];
        let header = ["MEASURE", "MVM", "AGAINST", "WHICH IS", "RATIO", "TARGET", "RESULT"];
        // Neighbours in a group often lack the same thing, which is then said once.
        let alike = self.rows.chunk_by(|a, b| (&a.group, &a.reason) == (&b.group, &b.reason));
        let reasons = alike.filter_map(|rows| {
            let more =
                if rows.len() > 1 { format!(", and {} more", rows.len() - 1) } else { "".into() };
            Some([format!("{}{more}", rows[0].title), rows[0].reason.clone()?])
        });
        let counts = Verdict::ALL.into_iter().filter_map(|verdict| {
            let count = self.rows.iter().filter(|row| row.verdict == verdict).count();
            (count > 0).then(|| format!("{}: {count}", verdict.name()))
        });
        let parts = [
            Some(table(conditions.map(|(name, value)| [name.to_owned(), value]).into())),
            table_with_header(header, self.rows.iter().map(Row::cells)),
            table_with_header(["NOT RUN OR FAILED", "BECAUSE"], reasons),
            Some(counts.collect::<Vec<_>>().join(", ")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Returns a report with a row that is met, one that is missed and two that were not run.
    pub fn example() -> TargetReport {
        let figure = |series: &str, value, is_emulated| {
            let (report, series) = ("restore".to_owned(), series.to_owned());
            Some(Figure { report, series, value, unit: Unit::Ms, is_emulated })
        };
        let not_run = |title: &str| Row {
            group: "restore".to_owned(),
            title: title.to_owned(),
            of: None,
            over: None,
            ratio: None,
            target: Some(Target::RatioAtLeast(2.0)),
            verdict: Verdict::NotRun,
            reason: Some("no room".to_owned()),
        };
        let measured = |title, ours: f64, target, verdict, is_emulated| Row {
            of: figure("mvm/a/reply", ours, is_emulated),
            over: figure("mvm/b/reply", 100.0, is_emulated),
            ratio: Some(ours / 100.0),
            target: Some(target),
            verdict,
            reason: None,
            ..not_run(title)
        };
        let rows = vec![
            measured("Near", 40.0, Target::RatioAtMost(0.5), Verdict::Met, true),
            measured("Far", 216.0, Target::ExcessAtMost(70.0), Verdict::Missed, false),
            not_run("Many"),
            not_run("Most"),
        ];
        TargetReport::new("<guest>".to_owned(), Host::default(), rows)
    }

    #[test]
    fn the_table_has_every_row_and_gives_a_shared_reason_once() {
        let expected = "
MEASURE          MVM      AGAINST  WHICH IS     RATIO    TARGET       RESULT
Near (EMULATED)  40.0 ms  100 ms   mvm/b/reply  0.400    <= 0.5       met
Far              216 ms   100 ms   mvm/b/reply  +116 ms  <= +70.0 ms  MISSED
Many             -        -        -            -        >= 2         not run
Most             -        -        -            -        >= 2         not run

NOT RUN OR FAILED  BECAUSE
Many, and 1 more   no room

met: 1, MISSED: 1, not run: 2";
        assert!(example().to_string().ends_with(expected), "{}", example());
    }
}

//! Looks figures up in a benchmark's report. A report is read from its JSON, because it may come
//! from a process in the lab.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::rows::Source;
use crate::report::{Figure, Skipped, Unit};

/// The parts of a report that the rows are made from.
#[derive(Deserialize)]
pub struct Figures {
    host: Host,
    series: Vec<Series>,
    skipped: Vec<Skipped>,
}

#[derive(Deserialize)]
struct Host {
    is_emulated: bool,
}

#[derive(Deserialize)]
struct Series {
    name: String,
    unit: Unit,
    p50: f64,
    details: BTreeMap<String, f64>,
}

/// Why there is no figure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The host or the command line lacks something.
    NotRun(String),
    /// A benchmark ran, and ended with this error.
    Failed(String),
}

impl Figures {
    pub fn find(&self, source: &Source) -> Result<Figure, Missing> {
        let Source { step, series: name, detail } = source;
        let Some(series) = self.series.iter().find(|series| series.name == *name) else {
            return Err(match self.skipped.iter().find(|skipped| covers(&skipped.name, name)) {
                Some(skipped) => Missing::NotRun(skipped.reason.clone()),
                None => Missing::Failed(format!("the report has no {name}")),
            });
        };
        let (series_name, value, unit) = match *detail {
            None => (name.clone(), series.p50, series.unit),
            Some((detail, unit)) => {
                let lacks = || Missing::Failed(format!("{name} has no {detail}"));
                (format!("{name}/{detail}"), *series.details.get(detail).ok_or_else(lacks)?, unit)
            }
        };
        let is_emulated = self.host.is_emulated;
        Ok(Figure { report: step.name(), series: series_name, value, unit, is_emulated })
    }
}

/// Says whether a skipped name is the start of a series' name. A `*` stands for the rest of a part.
fn covers(skipped: &str, series: &str) -> bool {
    let mut parts = series.split('/');
    let matches = |wanted: &str, part: &str| match wanted.strip_suffix('*') {
        Some(start) => part.starts_with(start),
        None => part == wanted,
    };
    skipped.split('/').all(|wanted| parts.next().is_some_and(|part| matches(wanted, part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skipped_name_covers_whole_parts() {
        for skipped in ["*/*", "mvm/*", "*/node", "*/no*", "mvm/node", "mvm/node/reply"] {
            assert!(covers(skipped, "mvm/node/reply"), "{skipped}");
        }
        for skipped in ["firecracker/*", "mvm/no", "*/net-*", "*/*/exits", "mvm/node/reply/more"] {
            assert!(!covers(skipped, "mvm/node/reply"), "{skipped}");
        }
    }
}

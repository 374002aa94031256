//! A benchmark's results, as JSON, text tables and SVG plots.

mod host;
mod plot;
mod samples;
mod series;
mod target_plot;
mod targets;
mod text;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::host::Host;
pub use self::samples::{Case, Measure, Sample, Samples, Skipped, System, Unit};
use self::series::{Ratio, Series};
pub use self::targets::{Figure, Row, Target, TargetReport, Verdict};

/// A benchmark's results. They serialize as the `--json` document, and display as tables.
#[derive(Debug, Serialize)]
pub struct Report {
    kind: &'static str,
    setup: Setup,
    host: Host,
    series: Vec<Series>,
    ratios: Vec<Ratio>,
    skipped: Vec<Skipped>,
}

/// The conditions under which a benchmark ran.
#[derive(Debug, Default, Serialize)]
pub struct Setup {
    pub guest: String,
    pub request: String,
    pub runs: usize,
    /// How many calls ran at once, or `None` if that differs between the cases.
    pub concurrency: Option<usize>,
    pub recorded_working_set: bool,
    pub page_cache_is_warm: bool,
    pub store_is_in_memory: bool,
    pub s3_delay_ms: Option<f64>,
}

impl Report {
    pub(crate) fn new(kind: &'static str, setup: Setup, host: Host, mut samples: Samples) -> Self {
        let skipped = std::mem::take(&mut samples.skipped);
        let series = Series::all(samples);
        Self { kind, setup, host, ratios: Ratio::all(&series), series, skipped }
    }

    /// Writes the JSON document and the plots into `folder`.
    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        self.save_as(folder, self.kind)
    }

    /// Like `save`, with file names that start with `name` rather than the report's kind.
    pub(crate) fn save_as(&self, folder: &Path, name: &str) -> Result<()> {
        write_file(folder, &format!("{name}.json"), serde_json::to_string_pretty(self)? + "\n")?;
        let mut plots = plot::all(self)?.into_iter();
        plots.try_for_each(|(plot, svg)| write_file(folder, &format!("{name}-{plot}.svg"), svg))
    }
}

fn write_file(folder: &Path, name: &str, content: String) -> Result<()> {
    let path = folder.join(name);
    fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
}

/// Escapes control characters, which would break a table's row, and which XML cannot hold.
fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

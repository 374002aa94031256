//! Formats a report as aligned text tables.

use std::{fmt, iter};

use super::samples::Unit;
use super::{Report, Series, Setup, System, printable};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.series.iter().map(|series| {
            let Series { p50, p99, min, max, mean, unit, .. } = *series;
            let [p50, p99, min, max, mean] = [p50, p99, min, max, mean].map(|n| amount(n, unit));
            [series.name.clone(), series.samples.len().to_string(), p50, p99, min, max, mean]
        });
        let breakdowns = self.series.iter().flat_map(|series| {
            let phases = series.phases.iter();
            let phases = phases.map(|it| format!("{} {}", it.name, amount(it.ms, Unit::Ms)));
            let details = series.details.iter().map(|(name, &value)| detail(name, value));
            let lists = [phases.collect::<Vec<_>>(), details.collect()].into_iter();
            lists.filter(|list| !list.is_empty()).map(|list| [series.name.clone(), list.join(", ")])
        });
        let ratios = self.ratios.iter();
        let ratios = ratios.map(|it| [it.of.clone(), it.over.clone(), number(it.ratio)]);
        let skipped = self.skipped.iter().map(|it| [it.name.clone(), it.reason.clone()]);
        let conditions = self.conditions().map(|(name, value)| [format!("{name}:"), value]);
        let mut tables = vec![
            Some(table(conditions.into())),
            table_with_header(["SERIES", "SAMPLES", "P50", "P99", "MIN", "MAX", "MEAN"], figures),
        ];
        if self.series.iter().any(Series::is_per_place) {
            tables.push(self.by_place());
        } else {
            tables.push(table_with_header(
                ["SERIES", "MEDIANS OF ITS PHASES AND DETAILS"],
                breakdowns,
            ));
            tables.push(table_with_header(["MEDIAN OF", "OVER THAT OF", "RATIO"], ratios));
        }
        tables.push(table_with_header(["NOT RUN", "BECAUSE"], skipped));
        f.write_str(&tables.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}

impl Report {
    /// Formats the table of `mvm bench guest`: a row for each workload, and a column for each
    /// place.
    fn by_place(&self) -> Option<String> {
        let has_series = |place: &System| self.series.iter().any(|it| it.case.system == *place);
        let places = Vec::from_iter(System::PLACES.into_iter().filter(has_series));
        let rows = self.series.chunk_by(Series::compares_with).map(|row| {
            let medians = places.iter().map(|&place| {
                let series = row.iter().find(|series| series.case.system == place);
                series.map_or("-".to_owned(), |series| amount(series.p50, series.unit))
            });
            let name = format!("{}/{}", row[0].case.name, row[0].measure.name_and_description().0);
            iter::once(name).chain(medians).collect()
        });
        let title = if self.host.is_emulated { "EMULATED MEDIANS" } else { "MEDIANS" };
        let names = places.iter().map(|place| place.to_string().to_uppercase());
        let header = Vec::from_iter(iter::once(title.to_owned()).chain(names));
        Some(table(iter::once(header).chain(rows).collect()))
    }

    fn conditions(&self) -> [(&'static str, String); 6] {
        let Setup { guest, request, runs, .. } = &self.setup;
        let load = if self.setup.concurrency.is_some() { "Request" } else { "Load" };
        let at_a_time = self.setup.concurrency.map(|count| format!(", with {count} at a time"));
        [
            ("Guest", guest.clone()),
            (load, request.clone()),
            ("Rounds", format!("{runs}{}", at_a_time.unwrap_or_default())),
            ("Store", self.setup.storage()),
            ("Host", self.host.summary()),
            ("Versions", self.host.versions()),
        ]
    }
}

impl Setup {
    pub(super) fn storage(&self) -> String {
        let parts = [
            Some(if self.store_is_in_memory { "on tmpfs" } else { "on disk" }.to_owned()),
            Some(format!("{} page cache", if self.page_cache_is_warm { "warm" } else { "cold" })),
            self.recorded_working_set.then(|| "recorded working set".to_owned()),
            self.s3_delay_ms.map(|ms| format!("{ms} ms added to each S3 request")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// Formats a number to three significant digits, but keeps all digits before the decimal point.
pub(super) fn number(value: f64) -> String {
    let decimals =
        [100.0, 10.0, 1.0, 0.1, 0.01].iter().filter(|&&limit| value.abs() < limit).count();
    if value == 0.0 { "0".to_owned() } else { format!("{value:.decimals$}") }
}

pub(super) fn amount(value: f64, unit: Unit) -> String {
    let (name, scale) = unit.display_unit();
    format!("{} {name}", number(value / scale)).trim_end().to_owned()
}

fn detail(name: &str, value: f64) -> String {
    let (name, value) = match name.rsplit_once('_') {
        Some((name, "ms")) => (name, amount(value, Unit::Ms)),
        Some((name, "bytes")) => (name, amount(value, Unit::Bytes)),
        _ => (name, value.to_string()),
    };
    format!("{} {value}", name.replace('_', " "))
}

/// Aligns rows of one length in columns.
pub(super) fn table(rows: Vec<impl AsRef<[String]>>) -> String {
    let rows: Vec<Vec<_>> =
        rows.iter().map(|row| row.as_ref().iter().map(|cell| printable(cell)).collect()).collect();
    let width = |n: usize| rows.iter().map(|row| row[n].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, &w)| format!("{cell:w$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Formats a table under a header, or returns `None` if there are no rows.
pub(super) fn table_with_header<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let rows: Vec<_> = iter::once(header.map(str::to_owned)).chain(rows).collect();
    (rows.len() > 1).then(|| table(rows))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Case, Host, Measure, Sample, Samples};

    #[test]
    fn small_figures_keep_their_digits() {
        let printed = [0.0, 0.004_56, 0.456, 4.567, 45.67, -45.67, 4567.8].map(number);
        assert_eq!(printed, ["0", "0.00456", "0.456", "4.57", "45.7", "-45.7", "4568"]);
    }

    #[test]
    fn places_stand_side_by_side_above_what_was_not_run() {
        let mut samples = Samples::default();
        for (place, ns) in [(System::Booted, 3000.0), (System::Process, 1000.0)] {
            samples.add(&Case::of(place, "syscall"), Measure::Time, Sample::new(ns));
            samples.add(&Case::of(place, "file-open"), Measure::Time, Sample::new(ns + 500.0));
        }
        samples.or_skip::<()>("runc/*", Err(anyhow::anyhow!("there is none")));
        let host = Host { is_emulated: true, ..Host::default() };
        let report = Report::new("guest", Setup::default(), host, samples);
        let expected = "
EMULATED MEDIANS  BOOTED   PROCESS
syscall/time      3.00 µs  1.00 µs
file-open/time    3.50 µs  1.50 µs

NOT RUN  BECAUSE
runc/*   there is none";
        assert!(report.to_string().ends_with(expected), "{report}");
        let ratios = report.ratios.iter().map(|it| (&it.of[..], &it.over[..], it.ratio));
        assert_eq!(ratios.clone().count(), 2);
        assert!(
            ratios.into_iter().any(|it| it == ("booted/syscall/time", "process/syscall/time", 3.0))
        );
    }

    #[test]
    fn the_tables_show_figures_details_and_emulation() {
        let (mut samples, mut sample) = (Samples::default(), Sample::new(75.0));
        sample.count("fetched_bytes", 8 << 20);
        sample.count("store_requests", 3);
        samples.add(&Case::mvm("cold"), Measure::Reply, sample);
        let host = Host { is_emulated: true, ..Host::default() };
        let text = Report::new("restore", Setup::default(), host, samples).to_string();
        assert!(text.contains("\nSERIES          SAMPLES  P50      P99 "), "{text}");
        assert!(text.contains("\nmvm/cold/reply  1        75.0 ms  75.0 ms "), "{text}");
        assert!(text.ends_with("\nmvm/cold/reply  fetched 8.00 MiB, store requests 3"), "{text}");
        assert!(text.contains("EMULATED") && !text.contains("RATIO"), "{text}");
    }
}

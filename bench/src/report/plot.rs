//! Draws a report as SVG plots: the distribution of each measure, and times against memory
//! size.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::samples::{System, Unit};
use super::text::amount;
use super::{Report, Series, printable};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: u32 = 760;
const HEADING_HEIGHT: u32 = 84;
const CHART_HEIGHT: u32 = 290;
const LEGEND_ROW: u16 = 20;
pub(super) const FONT: (&str, u32) = ("sans-serif", 15);
pub(super) const GRID: RGBColor = RGBColor(228, 228, 228);
/// Colours from Okabe and Ito's palette, which colour-blind readers can tell apart, and grey.
pub(super) const MVM_COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
    RGBColor(204, 121, 167),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
];
pub(super) const OTHERS_COLORS: [RGBColor; 2] = [RGBColor(213, 94, 0), RGBColor(230, 159, 0)];
const GVISOR_COLOR: RGBColor = RGBColor(120, 70, 20);
/// The most steps in a distribution's curve. More would enlarge the file and look the same.
const MAX_STEPS: usize = 100;
/// The value that is drawn in place of zero on a logarithmic axis.
pub(super) const FLOOR: f64 = 0.001;

/// Returns the name and the SVG text of each plot.
pub fn all(report: &Report) -> Result<Vec<(String, String)>> {
    let (sized, plain): (Vec<&Series>, Vec<&Series>) =
        report.series.iter().partition(|series| series.case.memory_bytes.is_some());
    let sized: Vec<&Series> = sized.into_iter().filter(|series| series.unit == Unit::Ms).collect();
    let mut plots = Vec::new();
    for group in plain.chunk_by(|a, b| a.compares_with(b)) {
        let (name, title) = group[0].measure.name_and_description();
        let (name, title) = match group[0].group() {
            Some(case) => (format!("{case}-{name}"), format!("{case}, {title}")),
            None => (name.to_owned(), title.to_owned()),
        };
        plots.push((name, distributions(report, &title, group)?));
    }
    if !sized.is_empty() {
        plots.push(("by-size".to_owned(), by_size(report, &sized)?));
    }
    Ok(plots)
}

/// Plots the cumulative distribution of each series in `group`. The series share one measure.
fn distributions(report: &Report, title: &str, group: &[&Series]) -> Result<String> {
    let (unit, scale) = group[0].unit.display_unit();
    let place = |value: f64| (value / scale).max(FLOOR);
    let (range, ticks) = axis(group.iter().flat_map(|series| [series.min, series.max].map(place)));
    let label = |(index, series): (usize, &&Series)| {
        let system = series.case.system;
        let palette = match system {
            System::Mvm | System::Booted => &MVM_COLORS[..],
            System::Restored => &MVM_COLORS[1..],
            System::Unikernel => &MVM_COLORS[2..],
            System::UnikernelRestored => &MVM_COLORS[3..],
            System::Gvisor => &[GVISOR_COLOR],
            System::Firecracker | System::Runc => &OTHERS_COLORS,
            System::Process => &OTHERS_COLORS[1..],
        };
        let rank = group[..index].iter().filter(|other| other.case.system == system).count();
        let [p50, p99] = [series.p50, series.p99].map(|value| amount(value, series.unit));
        let text = format!("{}: p50 {p50}, p99 {p99}, n = {}", series.case, series.samples.len());
        (text, palette[rank % palette.len()])
    };
    let legend: Vec<_> = group.iter().enumerate().map(label).collect();
    figure(report, title, &report.setup.guest, &legend, |area| {
        let mut chart =
            frame(area).build_cartesian_2d(range.log_scale().with_key_points(ticks), 0.0..100.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID).label_style(FONT).y_labels(6);
        mesh.x_desc(format!("{unit} (logarithmic)")).x_label_formatter(&f64::to_string);
        mesh.y_desc("% of samples at or below").y_label_formatter(&f64::to_string).draw()?;
        for (series, (_, color)) in group.iter().zip(&legend) {
            let (sorted, steps) = (series.sorted(), series.samples.len().min(MAX_STEPS));
            let percent = |step: usize| 100.0 * step as f64 / steps as f64;
            let stairs = (1..=steps).flat_map(|step| {
                let x = place(sorted.quantile(step, steps));
                [(x, percent(step - 1)), (x, percent(step))]
            });
            chart.draw_series(LineSeries::new(stairs, color.stroke_width(2)))?;
        }
        Ok(())
    })
}

/// Plots each measure against memory size: a line through the medians, with bars from the smallest
/// sample to the largest.
fn by_size(report: &Report, sized: &[&Series]) -> Result<String> {
    let mib = |series: &Series| (series.case.memory_bytes.unwrap_or_default() >> 20) as f64;
    let groups: Vec<&[&Series]> = sized.chunk_by(|a, b| a.measure == b.measure).collect();
    let label = |group: &&[&Series]| {
        format!("{}: median and range", group[0].measure.name_and_description().1)
    };
    let legend: Vec<_> = groups.iter().map(label).zip(MVM_COLORS).collect();
    let sizes: Vec<f64> = groups[0].iter().map(|series| mib(series)).collect();
    let (width, _) = axis(sizes.iter().copied());
    let (height, ticks) = axis(sized.iter().flat_map(|it| [it.min.max(FLOOR), it.max]));
    let guest = match report.kind {
        "fork" => "witness with a heap of half its memory",
        _ => "witness with the same heap at each size",
    };
    figure(report, "time against the size of memory", guest, &legend, |area| {
        let mut chart = frame(area).build_cartesian_2d(
            width.log_scale().with_key_points(sizes),
            height.log_scale().with_key_points(ticks),
        )?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID).label_style(FONT);
        mesh.x_desc("MiB of memory (logarithmic)").x_label_formatter(&f64::to_string);
        mesh.y_desc("ms (logarithmic)").y_label_formatter(&f64::to_string).draw()?;
        for (group, (_, color)) in groups.iter().zip(&legend) {
            let mut medians: Vec<_> = group.iter().map(|it| (mib(it), it.p50)).collect();
            medians.sort_by(|a, b| a.0.total_cmp(&b.0));
            chart.draw_series(medians.iter().map(|&at| Circle::new(at, 3, color.filled())))?;
            chart.draw_series(LineSeries::new(medians, color.stroke_width(2)))?;
            let bar =
                |it: &&Series| PathElement::new([(mib(it), it.min), (mib(it), it.max)], color);
            chart.draw_series(group.iter().map(bar))?;
        }
        Ok(())
    })
}

/// Draws one plot of a report, under the conditions that the report was taken in.
fn figure(
    report: &Report,
    title: &str,
    guest: &str,
    legend: &[(String, RGBColor)],
    chart: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    let Report { kind, setup, host, .. } = report;
    let at_a_time = setup.concurrency.map(|count| format!("{count} at a time; "));
    let notes = [
        format!("{guest}; {}", setup.request),
        format!("{}store {}", at_a_time.unwrap_or_default(), setup.storage()),
        host.summary(),
    ];
    let title = format!("mvm bench {kind}: {title}");
    Layout { title, notes, legend, chart_size: (WIDTH, CHART_HEIGHT) }.draw(chart)
}

/// What surrounds a chart: the conditions above, and the legend below, where it covers nothing.
pub(super) struct Layout<'a> {
    pub title: String,
    pub notes: [String; 3],
    pub legend: &'a [(String, RGBColor)],
    pub chart_size: (u32, u32),
}

impl Layout<'_> {
    pub fn draw(self, chart: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
        let Self { title, notes, legend, chart_size: (width, chart_height) } = self;
        let legend_height = u32::from(LEGEND_ROW) * u32::try_from(legend.len())? + 10;
        let size = (width, HEADING_HEIGHT + chart_height + legend_height);
        let mut svg = String::new();
        {
            let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            root.fill(&WHITE)?;
            let (heading, rest) = root.split_vertically(HEADING_HEIGHT);
            let (middle, foot) = rest.split_vertically(chart_height);
            heading.draw(&Text::new(title, (16, 12), (FONT.0, 21)))?;
            for (note, y) in notes.iter().zip([38, 53, 68]) {
                heading.draw(&Text::new(printable(note), (16, y), (FONT.0, 14)))?;
            }
            chart(&middle)?;
            for ((text, color), y) in legend.iter().zip((4..).step_by(LEGEND_ROW.into())) {
                foot.draw(&PathElement::new([(72, y + 5), (96, y + 5)], color.stroke_width(3)))?;
                foot.draw(&Text::new(text.as_str(), (104, y), FONT))?;
            }
            root.present()?;
        }
        Ok(svg)
    }
}

pub(super) fn frame<'a, 'b>(area: &'a Area<'b>) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(12).margin_right(28).x_label_area_size(42).y_label_area_size(60);
    builder
}

/// Returns the range of a logarithmic axis with a margin around `values`, and round tick values.
pub(super) fn axis(values: impl Iterator<Item = f64>) -> (Range<f64>, Vec<f64>) {
    let (min, max) = values.fold((f64::MAX, FLOOR), |(min, max), it| (min.min(it), max.max(it)));
    let range = min / 1.5..max * 1.5;
    let digits: &[u8] = match range.end / range.start {
        ..10.0 => &[1, 2, 3, 4, 5, 6, 8],
        ..10_000.0 => &[1, 2, 5],
        _ => &[1],
    };
    // Parsed and not multiplied, so that 0.3 prints as that.
    let round = (-3..10).flat_map(|power| {
        digits.iter().flat_map(move |digit| format!("{digit}e{power}").parse::<f64>())
    });
    let ticks = round.filter(|tick| range.contains(tick)).collect();
    (range, ticks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Case, Host, Measure, Sample, Samples, Setup};

    fn plots(guest: &str, values: impl Iterator<Item = u32>) -> Vec<(String, String)> {
        let mut samples = Samples::default();
        for value in values {
            for case in [Case::mvm("first"), Case::firecracker("file"), Case::sized(1 << 30)] {
                samples.add(&case, Measure::Running, Sample::new(value.into()));
                samples.add(&case, Measure::Reply, Sample::new(value.into()));
            }
        }
        let setup = Setup { guest: guest.to_owned(), ..Setup::default() };
        all(&Report::new("fork", setup, Host::default(), samples)).unwrap()
    }

    #[test]
    fn a_users_text_stays_text() {
        for (_, svg) in &plots("</text><script>&\u{1b}", 1..3)[..2] {
            assert!(svg.contains(r"&lt;/text&gt;&lt;script&gt;&amp;\u{1b}"), "{svg}");
            assert!(!svg.contains("<script") && !svg.contains('\u{1b}'));
        }
    }

    #[test]
    fn plots_stay_small_with_one_sample_of_zero_or_thousands() {
        for plots in [plots("", 0..1), plots("", 0..5000)] {
            let names: Vec<_> = plots.iter().map(|(name, _)| name).collect();
            assert_eq!(names, ["running", "reply", "by-size"]);
            assert!(plots.iter().all(|(_, svg)| svg.len() < 16 << 10));
        }
    }

    #[test]
    fn each_of_six_series_has_a_colour_of_its_own() {
        let mut samples = Samples::default();
        for name in ["a", "b", "c", "d", "e", "f"] {
            samples.add(&Case::mvm(name), Measure::Total, Sample::new(1.0));
        }
        let plots = all(&Report::new("store", Setup::default(), Host::default(), samples)).unwrap();
        let curves = plots[0].1.lines().filter(|line| line.contains(r#"stroke-width="2""#));
        let colours = curves.filter_map(|line| line.split("stroke=").nth(1)?.split(' ').next());
        assert_eq!(std::collections::HashSet::<&str>::from_iter(colours).len(), 6);
    }

    #[test]
    fn an_axis_has_round_marks_however_narrow_it_is() {
        assert_eq!(axis([0.3].into_iter()).1, [0.2, 0.3, 0.4]);
        assert_eq!(axis([8.0, 110.0].into_iter()).1, [10.0, 20.0, 50.0, 100.0]);
    }
}

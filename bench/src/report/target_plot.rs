//! Draws the rows of `mvm bench all` as an SVG plot, with each ratio beside its target.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::plot::{FLOOR, FONT, GRID, Layout, MVM_COLORS, OTHERS_COLORS, axis, frame};
use super::text::number;
use super::{Row, TargetReport, Verdict};

const WIDTH: u32 = 980;
/// The width of the column of titles, left of the chart.
const TITLES_WIDTH: i32 = 430;
const ROW_HEIGHT: u32 = 20;
const AXIS_HEIGHT: u32 = 70;
const MET: RGBColor = MVM_COLORS[0];
const MISSED: RGBColor = OTHERS_COLORS[0];
const NO_TARGET: RGBColor = MVM_COLORS[5];

/// A row that has a ratio, with the ratio that would just meet its target.
struct Point<'a> {
    row: &'a Row,
    ratio: f64,
    target: Option<f64>,
}

/// Returns the SVG text, or `None` if no row has a ratio.
pub fn draw(report: &TargetReport) -> Result<Option<String>> {
    let points: Vec<Point> = report.rows.iter().filter_map(Point::of).collect();
    if points.is_empty() {
        return Ok(None);
    }
    let count = u32::try_from(points.len())?;
    let values = points.iter().flat_map(|it| it.target.into_iter().chain([it.ratio]));
    let (range, ticks) = axis(values.chain([1.0]).map(|value| value.max(FLOOR)));
    let legend =
        [("met", MET), ("missed", MISSED), ("no target", NO_TARGET), ("the target", BLACK)];
    let layout = Layout {
        title: "mvm bench all: ratios and targets".to_owned(),
        notes: [report.guest.clone(), report.host.versions(), report.host.summary()],
        legend: &legend.map(|(text, color)| (text.to_owned(), color)),
        chart_size: (WIDTH, ROW_HEIGHT * count + AXIS_HEIGHT),
    };
    let svg = layout.draw(|area| {
        let mut chart = frame(area)
            .y_label_area_size(0)
            .margin_left(TITLES_WIDTH)
            .build_cartesian_2d(range.log_scale().with_key_points(ticks), 0.0..f64::from(count))?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().max_light_lines(0).bold_line_style(GRID).label_style(FONT);
        mesh.x_desc("mvm's figure over the other (logarithmic)");
        mesh.x_label_formatter(&f64::to_string).draw()?;
        let title_style = TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center));
        for (Point { row, ratio, target }, place) in points.iter().zip((0..count).rev()) {
            let (x, y) = (ratio.max(FLOOR), f64::from(place) + 0.5);
            let color = match row.verdict {
                Verdict::Met => MET,
                Verdict::Missed => MISSED,
                _ => NO_TARGET,
            };
            if let Some(target) = *target {
                chart.draw_series([
                    PathElement::new([(x, y), (target, y)], color.stroke_width(2)),
                    PathElement::new(
                        [(target, y - 0.35), (target, y + 0.35)],
                        BLACK.stroke_width(2),
                    ),
                ])?;
            }
            chart.draw_series([Circle::new((x, y), 4, color.filled())])?;
            let top = chart.backend_coord(&(x, y)).1 - area.get_base_pixel().1;
            let title = format!("{}: {}", row.label(), number(*ratio));
            area.draw(&Text::new(title, (TITLES_WIDTH - 8, top), &title_style))?;
        }
        Ok(())
    })?;
    Ok(Some(svg))
}

impl<'a> Point<'a> {
    fn of(row: &'a Row) -> Option<Self> {
        let (ratio, theirs) = (row.ratio?, row.over.as_ref()?.value);
        let limit = row.target.and_then(|target| target.limit(Some(theirs)));
        Some(Self { row, ratio, target: limit.map(|limit| limit / theirs) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::targets::tests::example;

    #[test]
    fn only_rows_with_a_ratio_are_drawn_and_each_target_becomes_a_ratio() {
        let mut report = example();
        let targets = Vec::from_iter(report.rows.iter().filter_map(Point::of).map(|it| it.target));
        assert_eq!(targets, [Some(0.5), Some(1.7)]);
        let svg = draw(&report).unwrap().unwrap();
        assert!(svg.contains("Near (EMULATED): 0.400") && svg.contains("Far: 2.16"), "{svg}");
        assert!(svg.contains("&lt;guest&gt;") && !svg.contains("Many"), "{svg}");

        report.rows.drain(..2);
        assert_eq!(draw(&report).unwrap(), None);
    }
}

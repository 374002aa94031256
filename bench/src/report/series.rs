//! Statistics of samples, and the ratios between systems.

use std::collections::BTreeMap;

use mvm_api::Phase;
use serde::Serialize;

use super::samples::{Case, Measure, Sample, Samples, System, Unit};

/// The samples of one case and measure, with their statistics.
#[derive(Debug, Serialize)]
pub struct Series {
    pub name: String,
    #[serde(flatten)]
    pub case: Case,
    pub measure: Measure,
    pub unit: Unit,
    pub p50: f64,
    pub p99: f64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// The median of each phase, over the samples that have that phase.
    pub phases: Vec<Phase>,
    /// The median of each detail, over the samples that have that detail.
    pub details: BTreeMap<&'static str, f64>,
    /// The samples, in the order in which they were taken.
    pub samples: Vec<Sample>,
}

/// The ratio of two series' medians. An mvm case is divided by Firecracker's, or by its baseline
/// case. In `mvm bench guest`, each place is divided by the plain process.
#[derive(Debug, Serialize)]
pub struct Ratio {
    pub of: String,
    pub over: String,
    pub ratio: f64,
}

/// At least one value, in rising order.
pub struct Sorted(Vec<f64>);

impl Sorted {
    fn new(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// Returns the quantile `part / whole` by nearest rank, so the result is always a measured
    /// value.
    pub fn quantile(&self, part: usize, whole: usize) -> f64 {
        self.0[(self.0.len() * part).div_ceil(whole).saturating_sub(1)]
    }

    fn median(&self) -> f64 {
        self.quantile(1, 2)
    }
}

impl Series {
    /// Makes a series of each case and measure, sorted so that those of one measure are adjacent.
    pub fn all(samples: Samples) -> Vec<Self> {
        let mut all: Vec<Self> = samples.taken.into_iter().map(Self::new).collect();
        // The series of one group stay together too.
        let rows: Vec<_> =
            all.iter().map(|it| (it.group().map(str::to_owned), it.measure)).collect();
        all.sort_by_key(|it| {
            let row =
                rows.iter().position(|row| (row.0.as_deref(), row.1) == (it.group(), it.measure));
            (it.case.memory_bytes.is_some(), it.measure, row)
        });
        all
    }

    fn new((case, measure, samples): (Case, Measure, Vec<Sample>)) -> Self {
        let sorted = Sorted::new(samples.iter().map(|sample| sample.value));
        let phases = samples.iter().flat_map(|sample| &sample.phases);
        let phases = medians(phases.map(|phase| (phase.name.clone(), phase.ms)));
        Self {
            name: format!("{case}/{}", measure.name_and_description().0),
            case,
            measure,
            unit: measure.unit(),
            p50: sorted.median(),
            p99: sorted.quantile(99, 100),
            min: sorted.quantile(0, 1),
            max: sorted.quantile(1, 1),
            mean: sorted.0.iter().sum::<f64>() / samples.len() as f64,
            phases: phases.map(|(name, ms)| Phase { name, ms }).collect(),
            details: medians(samples.iter().flat_map(|sample| sample.details.clone())).collect(),
            samples,
        }
    }

    /// Says whether the series comes from `mvm bench guest`, which compares places.
    pub fn is_per_place(&self) -> bool {
        System::PLACES.contains(&self.case.system)
    }

    /// Returns the name of the group to which the series' comparisons are limited, if they are.
    pub fn group(&self) -> Option<&str> {
        self.case.group.as_deref().or(self.is_per_place().then_some(&self.case.name))
    }

    /// Says whether the two series belong in one plot, or in one row of a table.
    pub fn compares_with(&self, other: &Self) -> bool {
        self.measure == other.measure && self.group() == other.group()
    }

    pub fn sorted(&self) -> Sorted {
        Sorted::new(self.samples.iter().map(|sample| sample.value))
    }
}

impl Ratio {
    pub fn all(series: &[Series]) -> Vec<Self> {
        let of = |system| series.iter().filter(move |it| it.case.system == system);
        let pairs = of(System::Firecracker)
            .chain(of(System::Mvm))
            .flat_map(|theirs| of(System::Mvm).map(move |ours| (ours, theirs)))
            .filter(|(ours, theirs)| {
                // Firecracker runs only at the guest's own size.
                (theirs.case.system == System::Firecracker && ours.case.memory_bytes.is_none())
                    || ours.case.baseline.as_ref() == Some(&theirs.case.name)
            })
            .chain(of(System::Process).flat_map(|plain| {
                series
                    .iter()
                    .filter(|it| it.case.system != System::Process)
                    .map(move |it| (it, plain))
            }))
            .filter(|(ours, theirs)| ours.compares_with(theirs) && theirs.p50 > 0.0);
        let ratio = |(ours, theirs): (&Series, &Series)| Self {
            of: ours.name.clone(),
            over: theirs.name.clone(),
            ratio: ours.p50 / theirs.p50,
        };
        pairs.map(ratio).collect()
    }
}

/// Groups values by name, and returns each group's median, in the order of first appearance.
fn medians<K: PartialEq>(values: impl Iterator<Item = (K, f64)>) -> impl Iterator<Item = (K, f64)> {
    let mut groups: Vec<(K, Vec<f64>)> = Vec::new();
    for (name, value) in values {
        match groups.iter_mut().find(|(known, _)| *known == name) {
            Some((_, group)) => group.push(value),
            None => groups.push((name, vec![value])),
        }
    }
    groups.into_iter().map(|(name, group)| (name, Sorted::new(group).median()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(samples: impl IntoIterator<Item = Sample>) -> Series {
        Series::new((Case::mvm("case"), Measure::Reply, samples.into_iter().collect()))
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let figures = |count: u32| {
            let it = series((1..=count).rev().map(|n| Sample::new(n.into())));
            [it.min, it.p50, it.p99, it.max, it.mean]
        };
        assert_eq!(figures(1), [1.0; 5]);
        assert_eq!(figures(15), [1.0, 8.0, 15.0, 15.0, 8.0]);
        assert_eq!(figures(200), [1.0, 100.0, 198.0, 200.0, 100.5]);
    }

    #[test]
    fn phases_keep_their_order_and_need_not_be_in_every_sample() {
        let phases = |list: &[(&str, f64)]| -> Vec<Phase> {
            list.iter().map(|&(name, ms)| Phase { name: name.to_owned(), ms }).collect()
        };
        let lists = [&[("z", 9.0), ("a", 5.0)][..], &[("z", 1.0)], &[("z", 2.0)]];
        let found = series(lists.map(|list| Sample::new(1.0).with_phases(phases(list))));
        let medians: Vec<_> = found.phases.iter().map(|it| (it.name.as_str(), it.ms)).collect();
        assert_eq!(medians, [("z", 2.0), ("a", 5.0)]);
    }

    #[test]
    fn a_ratio_is_of_medians_of_the_same_measure_and_guest() {
        let mut samples = Samples::default();
        for (ours, theirs) in [(1.0, 8.0), (2.0, 7.0), (90.0, 9.0)] {
            samples.add(&Case::mvm("resident"), Measure::Running, Sample::new(ours));
            samples.add(&Case::mvm("resident"), Measure::Reply, Sample::new(ours));
            samples.add(&Case::sized(1 << 30), Measure::Running, Sample::new(ours));
            samples.add(&Case::firecracker("file"), Measure::Running, Sample::new(theirs));
        }
        let [Ratio { of, over, ratio }] = &Ratio::all(&Series::all(samples))[..] else {
            panic!("there is one pair to compare");
        };
        assert_eq!([of, over], ["mvm/resident/running", "firecracker/file/running"]);
        assert_eq!(*ratio, 0.25);
    }
}

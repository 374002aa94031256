//! Figures that have been read already, in the form that Prometheus's library takes.

use std::fmt::{self, Display};

use mvm_runtime::Latencies;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

/// The labels of one time series, and its value.
type Row = (Vec<(&'static str, String)>, Box<dyn EncodeMetric + Send + Sync>);

/// The values of one scrape: each metric's name, help text and rows.
#[derive(Default)]
pub(super) struct Samples(Vec<(&'static str, &'static str, Vec<Row>)>);

/// Adds rows to one metric.
pub(super) struct Rows<'a>(&'a mut Vec<Row>);

impl Samples {
    pub fn metric(&mut self, name: &'static str, help: &'static str) -> Rows<'_> {
        Rows(&mut self.0.push_mut((name, help, Vec::new())).2)
    }
}

impl Rows<'_> {
    pub fn add(
        &mut self,
        labels: &[(&'static str, &dyn Display)],
        value: impl EncodeMetric + Send + Sync + 'static,
    ) -> &mut Self {
        self.0.push((
            labels.iter().map(|(name, text)| (*name, text.to_string())).collect(),
            Box::new(value),
        ));
        self
    }
}

pub(super) fn counter(value: u64) -> ConstCounter {
    ConstCounter::new(value)
}

pub(super) fn gauge(value: impl TryInto<i64>) -> ConstGauge {
    ConstGauge::new(value.try_into().unwrap_or(i64::MAX))
}

/// One of the page handler's histograms, whose buckets have been counted already.
pub(super) struct Buckets(pub Latencies);

impl EncodeMetric for Buckets {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let Latencies { buckets, sum } = &self.0;
        let count = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(sum.as_secs_f64(), count, buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

impl fmt::Debug for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, ..)| name)).finish()
    }
}

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, help, rows) in &self.0 {
            let Some((_, first)) = rows.first() else { continue };
            let mut family = encoder.encode_descriptor(name, help, None, first.metric_type())?;
            for (labels, value) in rows {
                value.encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

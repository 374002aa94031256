//! The flags that limit the rate of a VM's disk and network I/O.

use std::num::NonZeroU64;

use clap::Args;
use mvm_api::{self as api, RateLimit};
use mvm_wire::units::parse_size;

#[derive(Args)]
#[command(next_help_heading = "Limits for each second, which clones inherit; `none` lifts one")]
#[group(skip)]
pub struct Limits {
    /// Requests to each disk [default burst: a second's worth]
    #[arg(long, value_name = "N[:BURST]", value_parser = parse_count_rate)]
    disk_ops: Option<RateFlag>,
    /// Bytes to and from each disk; a bare number is MiB
    #[arg(long, value_name = "SIZE[:BURST]", value_parser = parse_size_rate)]
    disk_bandwidth: Option<RateFlag>,
    /// Frames in each direction
    #[arg(long, value_name = "N[:BURST]", value_parser = parse_count_rate)]
    net_ops: Option<RateFlag>,
    /// Bytes in each direction, published ports included
    #[arg(long, value_name = "SIZE[:BURST]", value_parser = parse_size_rate)]
    net_bandwidth: Option<RateFlag>,
}

/// The value of one rate flag: a limit, or `None` if the user wrote `none` to lift it.
#[derive(Clone, Debug, PartialEq)]
struct RateFlag(Option<RateLimit>);

impl From<Limits> for api::Limits {
    fn from(Limits { disk_ops, disk_bandwidth, net_ops, net_bandwidth }: Limits) -> Self {
        let [disk_ops, disk_bytes, net_ops, net_bytes] =
            [disk_ops, disk_bandwidth, net_ops, net_bandwidth].map(|flag| flag.map(|it| it.0));
        Self { disk_ops, disk_bytes, net_ops, net_bytes }
    }
}

fn parse_count_rate(text: &str) -> Result<RateFlag, String> {
    parse_rate(text, |it| it.trim().parse().map_err(|_| "write it like 100 or 100:500".to_owned()))
}

fn parse_size_rate(text: &str) -> Result<RateFlag, String> {
    parse_rate(text, parse_size)
}

fn parse_rate(text: &str, parse: fn(&str) -> Result<u64, String>) -> Result<RateFlag, String> {
    let text = text.trim().to_ascii_lowercase();
    if text == "none" {
        return Ok(RateFlag(None));
    }
    let positive = |text: &str| {
        NonZeroU64::new(parse(text)?).ok_or("it must be above 0; `none` lifts a limit".to_owned())
    };
    let (rate, burst) = text.split_once(':').map_or((&*text, None), |(a, b)| (a, Some(b)));
    let per_second = positive(rate.strip_suffix("/s").unwrap_or(rate))?;
    Ok(RateFlag(Some(RateLimit { per_second, burst: burst.map(positive).transpose()? })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_rate_is_the_same() {
        let (per_second, burst) = (NonZeroU64::new(512 << 10).unwrap(), NonZeroU64::new(2 << 20));
        for text in ["512K:2M", "0.5:2", "512 kib/S:2048k"] {
            assert_eq!(parse_size_rate(text), Ok(RateFlag(Some(RateLimit { per_second, burst }))));
        }
        assert_eq!(parse_count_rate("None"), Ok(RateFlag(None)));
        for text in ["", "0", "5:", "5:0", "1k", "-1", "1:2:3"] {
            assert!(parse_count_rate(text).is_err(), "{text}");
        }
    }
}

//! Parses and formats sizes and durations for people.

use std::time::Duration;

/// Reads a duration as people type it: `30s`, `1.5m`, `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let text = text.trim().to_ascii_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds.or_else(|| humantime::parse_duration(&text).ok()) {
        Some(duration) if (Duration::from_millis(1)..=LONGEST).contains(&duration) => Ok(duration),
        Some(_) => Err("a duration must lie between a millisecond and a year".to_owned()),
        None => Err(format!("{text:?} is no duration; write it like 30s or 5m")),
    }
}

/// Reads `512`, `512M`, `512mb` or `0.5GiB` as bytes. Units are binary, and a bare number is MiB.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let refuse = || format!("{text:?} is no size; write it like 512, 512M or 0.5GiB");
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "" | "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(refuse()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let bytes = || {
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        Some(digits.checked_mul(1 << shift)?.div_ceil(scale).try_into().unwrap_or(u64::MAX))
    };
    bytes().ok_or_else(refuse)
}

/// Like `parse_size`, but rounds up to a whole MiB, which is the unit of a VM's memory.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    Ok(parse_size(text)?.checked_next_multiple_of(1 << 20).unwrap_or(u64::MAX))
}

/// Formats a number of bytes in binary units, such as `1.5 KiB`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let value = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {unit}", value.strip_suffix(".0").unwrap_or(&value))
}

/// Formats a number of milliseconds, such as `3.1 ms` or `1.23 s`.
pub fn time(millis: f64) -> String {
    match millis {
        ..100.0 => format!("{millis:.1} ms"),
        ..1000.0 => format!("{millis:.0} ms"),
        _ => format!("{:.2} s", millis / 1000.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_the_same() {
        for text in
            ["512", "512M", "512mb", "512 MiB", "512Mi", "0.5GiB", ".5g", "524288K", "536870912b"]
        {
            assert_eq!(parse_memory(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(parse_memory("0.3G"), Ok(308 << 20));
        assert_eq!(parse_memory("99999999999T"), Ok(u64::MAX));
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "M", ".", "-1", "1e3", "1,5G", "1.2.3", "12 parsecs"] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_binary_units() {
        let printed = [0, 1023, 1536, 512 << 20, u64::MAX].map(size);
        assert_eq!(printed, ["0 B", "1023 B", "1.5 KiB", "512 MiB", "16777216 TiB"]);
    }
}

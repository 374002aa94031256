//! Times in requests and in streams, which are finer than a reply's `created`.

use std::time::{Duration, SystemTime};

/// Formats a time in RFC 3339, in UTC and with nine decimals, so that such texts sort by time.
pub fn precise_timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_nanos(time).to_string()
}

/// Reads a time in RFC 3339, which ends in `Z` or in an offset such as `+02:00`.
pub fn parse_timestamp(text: &str) -> Option<SystemTime> {
    let text = text.to_ascii_uppercase().replace(' ', "T");
    if text.ends_with('Z') {
        return humantime::parse_rfc3339(&text).ok();
    }
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    let (hours, minutes) = zone.get(1..)?.split_once(':')?;
    let hours = hours.parse::<u64>().ok().filter(|&hours| hours < 24)?;
    let minutes = minutes.parse::<u64>().ok().filter(|&minutes| minutes < 60)?;
    let offset = Duration::from_secs(60 * (60 * hours + minutes));
    match zone.as_bytes()[0] {
        b'+' => local.checked_sub(offset),
        b'-' => local.checked_add(offset),
        _ => None,
    }
    .filter(|&time| time >= SystemTime::UNIX_EPOCH)
}

/// The part of a log or of the events that a caller asks for. Both ends belong to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeRange {
    pub since: Option<SystemTime>,
    /// A stream ends at this time.
    pub until: Option<SystemTime>,
}

impl TimeRange {
    pub fn contains(&self, time: SystemTime) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time <= until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_a_zone_and_any_zone_will_do() {
        for text in [
            "2026-03-01T12:00:00.5Z",
            "2026-03-01t14:30:00.5+02:30",
            "2026-03-01 07:00:00.50-05:00",
        ] {
            let time = parse_timestamp(text).map(precise_timestamp);
            assert_eq!(time.as_deref(), Some("2026-03-01T12:00:00.500000000Z"), "{text}");
        }
        for text in ["", "2026-03-01", "2026-03-01T12:00:00", "2026-03-01T12:00:00+25:00", "ééééé"]
        {
            assert_eq!(parse_timestamp(text), None, "{text}");
        }
    }
}

//! Reads the value of `--since` and `--until`, in the forms that Docker takes.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mvm_api::parse_timestamp;
use nix::libc;

/// The start of the year 10000, which RFC 3339 cannot write.
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_800);

/// Reads Unix seconds, an age, or a date with as much of a time as is given. A date without a zone is
/// in the local one.
pub(super) fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let age = || {
        let time = SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
        Some(time.unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH))
    };
    let time = match text {
        "0" => age(),
        _ => unix_time(text).or_else(age).or_else(|| date_and_time(text)),
    };
    time.filter(|time| (UNIX_EPOCH..UNIX_EPOCH + END_OF_TIME).contains(time))
        .ok_or("write it like 2026-01-31T12:00:00Z, 2026-01-31, 1769860800 or 10m")
}

fn unix_time(text: &str) -> Option<SystemTime> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos = format!("{fraction:0<9}").parse().ok().filter(|_| fraction.len() <= 9)?;
    UNIX_EPOCH.checked_add(Duration::new(seconds.parse().ok()?, nanos))
}

fn date_and_time(text: &str) -> Option<SystemTime> {
    const MIDNIGHT: &str = "T00:00:00";
    let (date, rest) = text.split_at_checked("2026-01-31".len())?;
    let (time, zone) = rest.split_at(rest.find(['Z', 'z', '+', '-']).unwrap_or(rest.len()));
    let whole = format!("{date}{time}{}", MIDNIGHT.get(time.len()..).unwrap_or_default());
    if !zone.is_empty() {
        return parse_timestamp(&format!("{whole}{zone}"));
    }
    let as_utc = parse_timestamp(&format!("{whole}Z"))?;
    let shift = |guess: SystemTime| match local_offset(guess)? {
        east @ 0.. => as_utc.checked_sub(Duration::from_secs(east.unsigned_abs())),
        west => as_utc.checked_add(Duration::from_secs(west.unsigned_abs())),
    };
    // The first guess may lie across a change of the zone's offset.
    shift(shift(as_utc)?)
}

/// How many seconds the local zone is ahead of UTC at `time`.
#[allow(unsafe_code)]
fn local_offset(time: SystemTime) -> Option<i64> {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().try_into().ok()?;
    let mut local = std::mem::MaybeUninit::uninit();
    // SAFETY: both pointers are valid, and the result is null or else points to the filled `local`.
    unsafe { libc::localtime_r(&seconds, local.as_mut_ptr()).as_ref() }.map(|it| it.tm_gmtoff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_time_is_read() {
        let noon = UNIX_EPOCH + Duration::from_secs(1_769_860_800);
        for text in
            ["1769860800", "2026-01-31T12:00:00Z", "2026-01-31T13+01:00", "2026-01-31-12:00"]
        {
            assert_eq!(parse_time(text), Ok(noon), "{text}");
        }
        assert_eq!(parse_time("1769860800.25"), Ok(noon + Duration::from_millis(250)));
        let (before, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let ago = parse_time("1h").unwrap() + hour;
        assert!((before..=SystemTime::now()).contains(&ago));
        for text in ["", "yesterday", "2026-13-01", "31.01.2026", "-5m", "99999999999999999"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}

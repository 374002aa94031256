//! Reads the names of signals, as `kill` and Docker spell them.

use nix::sys::signal::Signal;

use crate::error::{Error, Result};

/// The real-time signals as glibc numbers them, which keeps the first two for itself.
const RTMIN: u8 = 34;
const RTMAX: u8 = 64;

/// The number of a signal such as `15`, `term`, `SIGTERM` or `SIGRTMIN+3`.
pub(super) fn parse(text: &str) -> Result<u8> {
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |prefix: &str, base: u8| {
        let offset = name.strip_prefix(prefix)?;
        let number =
            base.checked_add_signed(if offset.is_empty() { 0 } else { offset.parse().ok()? });
        number.filter(|number| (RTMIN..=RTMAX).contains(number))
    };
    let named = format!("SIG{name}").parse::<Signal>().ok().map(|signal| signal as u8);
    let number = upper.parse().ok().filter(|number| (1..=RTMAX).contains(number));
    let found = number.or(named).or(real_time("RTMIN", RTMIN)).or(real_time("RTMAX", RTMAX));
    found.ok_or_else(|| Error::Invalid(format!("{text:?} is no signal; write it like TERM or 15")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_by_its_name_or_its_number() {
        for (text, number) in [
            ("9", 9),
            ("term", 15),
            ("SIGHUP", 1),
            ("SIGRTMIN+3", 37),
            ("rtmax-1", 63),
            ("RTMIN", 34),
        ] {
            assert_eq!(parse(text).unwrap(), number, "{text}");
        }
        for text in ["", "0", "65", "SIG", "SIG9", "RTMIN-1", "RTMAX+1", "nope"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

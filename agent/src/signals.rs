//! Reads a signal's name or number, as `mvm kill` and an image's `StopSignal` spell it.

use nix::sys::signal::Signal;

/// The first real-time signal that programs use. The C libraries keep the two before it.
const RTMIN: u8 = 34;
/// The highest signal number.
pub(crate) const RTMAX: u8 = 64;

/// Parses `15`, `TERM`, `sigterm` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Option<u8> {
    let text = text.trim().to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let offset = |rest: &str, sign| match rest {
        "" => Some(0),
        _ => rest.strip_prefix(sign)?.parse().ok().filter(|&offset| offset <= RTMAX - RTMIN),
    };
    let number = if let Some(rest) = name.strip_prefix("RTMIN") {
        RTMIN + offset(rest, '+')?
    } else if let Some(rest) = name.strip_prefix("RTMAX") {
        RTMAX - offset(rest, '-')?
    } else {
        text.parse().ok().or_else(|| Some(format!("SIG{name}").parse::<Signal>().ok()? as u8))?
    };
    (1..=RTMAX).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_a_number_or_a_name_in_any_case() {
        let names = ["15", "SIGQUIT", "winch", "SIGRTMIN+3", "RTMIN", "SIGRTMAX-1", "64"];
        assert_eq!(names.map(parse), [15, 3, 28, 37, 34, 63, 64].map(Some));
        assert_eq!(["", "0", "65", "SIG9", "RTMIN-1", "RTMIN+31", "STOPIT"].map(parse), [None; 7]);
    }
}

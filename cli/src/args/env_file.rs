//! Reads an `--env-file` by Docker's rules. A value is taken as it is: quotes, `$` and `#` mean
//! nothing in it.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

/// The most that a request to the daemon can carry.
const MAX_SIZE: u64 = 1 << 20;
/// Docker reads no longer line.
const MAX_LINE: usize = (64 << 10) - 1;

/// The variables of one file, in order.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct EnvFile(pub Vec<(String, String)>);

pub(super) fn read(path: PathBuf) -> Result<EnvFile, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_SIZE {
        return Err("it is larger than the limit of 1 MiB".to_owned());
    }
    parse(&bytes, |name| std::env::var(name).ok())
}

/// `lookup` gives the value of a name that stands alone. A name without a value is left out.
fn parse(bytes: &[u8], lookup: impl Fn(&str) -> Option<String>) -> Result<EnvFile, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // Docker would take such a file for one line, and set one variable or none without a word.
    if !bytes.contains(&b'\n') && bytes.trim_ascii_end().contains(&b'\r') {
        return Err("its lines end in CR alone; save it with LF or CRLF".to_owned());
    }
    let mut variables = Vec::new();
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let parsed = parse_line(line).map_err(|problem| format!("line {number}: {problem}"))?;
        if let Some((name, value)) = parsed {
            let value = value.map(str::to_owned).or_else(|| lookup(name));
            variables.extend(value.map(|value| (name.to_owned(), value)));
        }
    }
    Ok(EnvFile(variables))
}

/// Returns the line's name and value, or `None` for a comment or an empty line. An error never quotes
/// the value, which may be a secret.
fn parse_line(line: &[u8]) -> Result<Option<(&str, Option<&str>)>, String> {
    if line.len() > MAX_LINE {
        return Err("it is longer than the limit of 64 KiB".to_owned());
    }
    let line = str::from_utf8(line).ok().filter(|line| !line.contains('\0'));
    let line = line.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
    let line = line.strip_suffix('\r').unwrap_or(line).trim_start();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    match line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value))) {
        ("", _) => Err("there is no name before the =".to_owned()),
        (name, None) if name.contains([' ', '\t']) => Err("it is not NAME=VALUE".to_owned()),
        (name, _) if name.contains([' ', '\t']) => Err(format!(
            "the name {:?} holds white space; write NAME=VALUE",
            name.chars().take(40).collect::<String>()
        )),
        variable => Ok(Some(variable)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(bytes: &[u8]) -> Result<Vec<String>, String> {
        let file = parse(bytes, |name| (name == "OURS").then(|| "passed on".to_owned()))?;
        Ok(file.0.iter().map(|(name, value)| format!("{name}|{value}")).collect())
    }

    #[test]
    fn values_stay_as_they_are_written_whatever_the_line_ends() {
        let text = "# note\n\n  A=1\n\t# B=2\nQ=\"a b\" # $A \nE=\nOURS\nUNSET\nU=x=é\n1.x-y=z";
        let expected = ["A|1", "Q|\"a b\" # $A ", "E|", "OURS|passed on", "U|x=é", "1.x-y|z"];
        for text in [text.to_owned(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
            assert_eq!(shown(text.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn a_file_whose_lines_end_in_cr_alone_is_refused() {
        assert!(shown(b"# note\rA=1\r").unwrap_err().contains("CR alone"));
        assert_eq!(shown(b"A=1\r").unwrap(), ["A|1"]);
    }

    #[test]
    fn a_bad_line_is_named_without_its_value() {
        let long = format!("A={}", "secret".repeat(11_000));
        for (line, problem) in [
            (&b"export A=secret"[..], "the name \"export A\" holds white space"),
            (b"A =secret", "the name \"A \" holds white space"),
            (b"PASSWORD: secret", "it is not NAME=VALUE"),
            (b"=secret", "there is no name"),
            (b"A=secret\xe9", "it is not UTF-8"),
            (b"A\0=\0", "it is not UTF-8"),
            (long.as_bytes(), "it is longer"),
        ] {
            let error = shown(&[b"OK=1\n", line].concat()).unwrap_err();
            assert!(error.starts_with(&format!("line 2: {problem}")), "{error}");
            assert!(!error.contains("secret"));
        }
    }
}

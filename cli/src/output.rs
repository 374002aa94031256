//! Prints results on standard output, and everything else on standard error.
//!
//! Nothing here uses `println!`, which panics on a closed pipe. A failed write is returned as an
//! error instead, and `main` treats a closed pipe as success.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use mvm_api::{ErrorCode, Failure};
use serde::Serialize;

/// The output format that the user chose: text, or one JSON document with `--json`.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a command's result: `value` as JSON, or else the string that `text` makes from it.
    pub fn show<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { text(value) };
        if text.is_empty() { Ok(()) } else { write_stdout(format!("{text}\n").as_bytes()) }
    }

    /// Prints a line for the user to follow along. Under `--json` the line goes to standard error,
    /// so that standard output holds only the JSON document.
    pub fn commentary(self, line: impl Display) -> Result<()> {
        self.guest_output(format!("{line}\n").as_bytes())
    }

    /// Prints a guest's output. Under `--json` it goes to standard error, as commentary does.
    pub fn guest_output(self, output: &[u8]) -> Result<()> {
        if self.json { Ok(io::stderr().write_all(output)?) } else { write_stdout(output) }
    }

    /// Prints a command's failure on standard error. Under `--json`, an error from the daemon is
    /// followed by one line with the API's error body, so that a script can read the error's code.
    pub fn report(self, error: &anyhow::Error) {
        match error.downcast_ref::<mvm_client::Error>() {
            Some(mvm_client::Error::BadReply(cause)) => print_error(&format!(
                "{error}; after an upgrade, run `mvm shutdown --keep-vms`: {cause}"
            )),
            Some(mvm_client::Error::Api(body)) if self.json => {
                print_error(error);
                if let Ok(line) = serde_json::to_string(&Failure { error: body.clone() }) {
                    let _ = writeln!(io::stderr(), "{line}");
                }
            }
            Some(refusal) if refusal.code() == Some(ErrorCode::Unauthorized) => print_error(
                &"the daemon refused the call; put one of its tokens in MVM_TOKEN or MVM_TOKEN_FILE",
            ),
            _ => print_error(error),
        }
    }
}

pub fn write_stdout(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    Ok(stdout.flush()?)
}

/// Says whether `error` means that the reader of the output has gone, as in `mvm ps | head -1`.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints `mvm: PROBLEM` on standard error, with the chain of causes if `problem` has one.
pub fn print_error(problem: &impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "mvm: {problem:#}");
}

pub fn warn(warning: impl Display) {
    print_error(&format!("warning: {warning}"));
}

/// Aligns rows in columns. Control characters are escaped, so that no cell can break its row.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let escape = |cell: String| -> String {
        let shown =
            |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
        cell.chars().map(shown).collect()
    };
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(escape)).collect();
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, w)| format!("{cell:w$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn table_with_header<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table([header.map(str::to_owned)].into_iter().chain(rows))
}

/// Formats one `Name: value` line for each field that has a value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    table(fields.into_iter().filter_map(|(name, value)| Some([format!("{name}:"), value?])))
}

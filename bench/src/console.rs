//! Reads a guest's console, or a program's output, line by line.

use std::io::Read;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use regex::Regex;

use crate::wait::WaitLimit;

/// A reader of lines, which keeps the bytes after a match for the next search.
pub struct Console<R> {
    output: R,
    unread: Vec<u8>,
}

impl<R: Read + AsFd> Console<R> {
    pub fn new(output: R) -> Self {
        Self { output, unread: Vec::new() }
    }

    /// Returns the output up to the end of the next complete line that matches.
    pub fn expect(&mut self, pattern: &Regex, wait_limit: &WaitLimit) -> Result<String> {
        let (deadline, mut text) = (wait_limit.start(), String::new());
        loop {
            while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let start = text.len();
                text += &String::from_utf8_lossy(self.unread.drain(..=end).as_slice());
                if pattern.is_match(text[start..].trim_end_matches(['\r', '\n'])) {
                    return Ok(text);
                }
            }
            deadline.read(&mut self.output, &mut self.unread).with_context(|| {
                let last = text.lines().last().unwrap_or_default();
                format!("no line matches `{pattern}` (the last was {last:?})")
            })?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use super::*;
    use crate::wait::tests::generous_limit;

    #[test]
    fn only_a_complete_line_matches_and_only_once() {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"not OK 0\nOK 1\r\nOK 2\npanic\nOK 3").unwrap();
        drop(writer);
        let (mut console, pattern) = (Console::new(reader), Regex::new(r"^OK \d$").unwrap());
        assert_eq!(console.expect(&pattern, &generous_limit()).unwrap(), "not OK 0\nOK 1\r\n");
        assert_eq!(console.expect(&pattern, &generous_limit()).unwrap(), "OK 2\n");
        let error = console.expect(&pattern, &generous_limit()).unwrap_err();
        assert!(error.to_string().contains("\"panic\""), "{error}");
    }
}

//! Turns Buildah's output into lines for the user, and notes which step is running.

use std::sync::{Arc, LazyLock};

use mvm_client::printable;
use regex::Regex;

use crate::Error;
use crate::base::Base;
use crate::dockerfile::{Dockerfile, pattern};

/// A longer line is split.
const MAX_LINE: usize = 16 << 10;

static STEP: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:\[(\d+)/\d+\] )?STEP (\d+)/\d+: "));

/// Takes each line that the user is to see.
pub(crate) type Sink = Arc<dyn Fn(&str) + Send + Sync>;

pub(crate) struct Log {
    sink: Sink,
    /// Each base's id, which Buildah prints, and the name that the user has written.
    names: Vec<(String, String)>,
    partial: Vec<u8>,
    /// The numbers of the last stage and step that have begun.
    step: Option<(usize, usize)>,
    last_line: String,
}

impl Log {
    pub fn new(sink: Sink, dockerfile: &Dockerfile, bases: &[Base]) -> Self {
        let names =
            bases.iter().map(|base| base.id.clone()).zip(dockerfile.bases().to_vec()).collect();
        Self { sink, names, partial: Vec::new(), step: None, last_line: String::new() }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n") || self.partial.len() > MAX_LINE {
                self.end_line();
            }
        }
    }

    /// The error of a build that has ended with a failure. `message` is the agent's, if it has one.
    pub fn failure(mut self, dockerfile: &Dockerfile, message: &str) -> Error {
        if !self.partial.is_empty() {
            self.end_line();
        }
        let cause = if message.is_empty() { self.last_line.as_str() } else { message };
        // Buildah's own error quotes the whole step first.
        let cause = cause
            .rsplit_once("\": ")
            .filter(|_| cause.contains("at STEP"))
            .map_or(cause, |it| it.1);
        let cause = cause
            .trim_start_matches("Error: ")
            .trim_start_matches("while running runtime: ")
            .to_owned();
        match self.step.and_then(|(stage, step)| dockerfile.line_of(stage, step)) {
            Some((line, instruction)) => Error::Step { line, instruction, cause },
            None => Error::Builder(cause),
        }
    }

    fn end_line(&mut self) {
        let bytes = std::mem::take(&mut self.partial);
        // Of a progress bar that is drawn again and again, only the last state is kept.
        let line = String::from_utf8_lossy(&bytes);
        let line = printable(
            &line.trim_end().rsplit('\r').next().unwrap_or_default().replace('\t', "    "),
        );
        let line = self.names.iter().fold(line, |line, (id, name)| line.replace(id, name));
        if let Some(found) = STEP.captures(&line) {
            let number = |group| found.get(group).map_or(Some(1), |it| it.as_str().parse().ok());
            self.step = number(1).zip(number(2));
        }
        // Buildah prints the id of each step's image, which is of no use outside the VM.
        let id = line.trim_start_matches("--> ");
        if [12, 64].contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_hexdigit())
            && id != line
        {
            return;
        }
        (self.sink)(if line.starts_with("--> Using cache") { "--> Using cache" } else { &line });
        self.last_line = line;
    }
}

//! The exit file of a VM, which says why the VM ended.

use std::io;
use std::os::fd::AsFd;

use crate::FailureKind;

/// How a failure's kind is written in place of an exit status. Any other kind is written as `-`.
const KIND_WORDS: [(FailureKind, &str); 2] =
    [(FailureKind::Store, "store"), (FailureKind::StoreDamaged, "store-damaged")];

/// Why a VM ended.
///
/// Whoever ends a VM appends a line to its exit file, and the first line counts. So the cause is
/// kept even if no daemon is running at the time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitRecord {
    /// The status that the guest exited with, or the kind of failure that ended it.
    pub outcome: Result<u8, FailureKind>,
    pub reason: String,
}

impl ExitRecord {
    /// A record for a guest that ended normally.
    pub fn exited(status: u8, reason: impl Into<String>) -> Self {
        Self { outcome: Ok(status), reason: reason.into() }
    }

    /// A record for a VM that crashed or was killed.
    pub fn failure(reason: impl Into<String>) -> Self {
        Self { outcome: Err(FailureKind::Unspecified), reason: reason.into() }
    }

    /// The exit status for a command that has waited for the VM.
    pub fn code(&self) -> u8 {
        self.outcome.unwrap_or(1)
    }

    /// Appends the record as one line. It is one write, so lines from several processes do not mix.
    pub fn append_to(&self, file: impl AsFd) -> io::Result<()> {
        let word = |kind| KIND_WORDS.iter().find(|(own, _)| *own == kind).map(|(_, word)| *word);
        let outcome = match self.outcome {
            Ok(status) => status.to_string(),
            Err(kind) => word(kind).unwrap_or("-").to_owned(),
        };
        let line = format!("{outcome} {}\n", self.reason.replace('\n', " "));
        Ok(rustix::io::write(file, line.as_bytes()).map(drop)?)
    }

    /// Parses the first line of an exit file.
    pub fn first_in(text: &str) -> Option<Self> {
        let (outcome, reason) = text.lines().next()?.split_once(' ')?;
        let kind = KIND_WORDS.iter().find(|(_, word)| *word == outcome).map(|(kind, _)| *kind);
        let outcome = outcome.parse().map_err(|_| kind.unwrap_or(FailureKind::Unspecified));
        Some(Self { outcome, reason: reason.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_status_or_its_kind_in_the_file() {
        let damaged = ExitRecord { outcome: Err(FailureKind::StoreDamaged), reason: "a b".into() };
        for record in [ExitRecord::exited(3, "a b"), ExitRecord::failure("a b"), damaged] {
            let (reader, writer) = io::pipe().unwrap();
            record.append_to(writer).unwrap();
            assert_eq!(ExitRecord::first_in(&io::read_to_string(reader).unwrap()), Some(record));
        }
    }
}

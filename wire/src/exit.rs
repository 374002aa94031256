use std::fs::File;
use std::io::{self, Write};

/// Why a VM ended.
///
/// Whoever ends a VM appends a line to its exit file, and the first line stands. So the cause
/// survives even if no service is running to hear it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitRecord {
    /// 0 if the guest ended in good order.
    pub code: u8,
    pub reason: String,
}

impl ExitRecord {
    pub fn failure(reason: impl Into<String>) -> Self {
        Self { code: 1, reason: reason.into() }
    }

    pub fn append_to(&self, mut file: &File) -> io::Result<()> {
        file.write_all(format!("{} {}\n", self.code, self.reason.replace('\n', " ")).as_bytes())
    }

    pub fn first_in(text: &str) -> Option<Self> {
        let (code, reason) = text.lines().next()?.split_once(' ')?;
        Some(Self { code: code.parse().ok()?, reason: reason.to_owned() })
    }
}

use std::io;
use std::os::fd::AsFd;

/// Why a VM ended.
///
/// Whoever ends a VM appends a line to its exit file, and the first line stands. So the cause
/// survives even if no service is running to hear it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitRecord {
    /// The status that the guest ended with, or `None` if it did not end in good order.
    pub status: Option<u8>,
    pub reason: String,
}

impl ExitRecord {
    pub fn failure(reason: impl Into<String>) -> Self {
        Self { status: None, reason: reason.into() }
    }

    pub fn code(&self) -> u8 {
        self.status.unwrap_or(1)
    }

    /// One write, so that lines from several processes do not mix.
    pub fn append_to(&self, file: impl AsFd) -> io::Result<()> {
        let status = self.status.map_or("-".to_owned(), |status| status.to_string());
        let line = format!("{status} {}\n", self.reason.replace('\n', " "));
        Ok(rustix::io::write(file, line.as_bytes()).map(drop)?)
    }

    pub fn first_in(text: &str) -> Option<Self> {
        let (status, reason) = text.lines().next()?.split_once(' ')?;
        Some(Self { status: status.parse().ok(), reason: reason.to_owned() })
    }
}

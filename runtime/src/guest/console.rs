//! A VM's serial console: reading its log, and typing at it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use mvm_api::Name;
use mvm_vmm::MAX_LOG;
use mvm_wire::ExitRecord;
use regex::bytes::Regex;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, Result};
use crate::process::watch_readable;
use crate::vmm::{VmDir, VmmProcess};
use crate::wall_clock::sleep_until_time;

const READ_SIZE: usize = 64 << 10;

/// The console of one VMM's guest. Its log can still be read after the VMM has ended.
pub struct Console {
    name: Name,
    dir: Arc<VmDir>,
    /// The error is why the VMM has ended.
    vmm: Result<VmmProcess, String>,
}

struct LogReader {
    log: File,
    offset: u64,
    /// While more output is to be waited for: the VMM, and the eventfd that it signals after each write.
    follow: Option<(VmmProcess, AsyncFd<OwnedFd>)>,
    /// When to stop waiting.
    until: Option<SystemTime>,
}

impl LogReader {
    async fn next(mut self) -> Result<Option<((u64, Bytes), Self)>> {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            // The VMM keeps only the last `MAX_LOG` bytes, and makes a hole of the rest.
            self.offset = self.offset.max(length(&self.log)?.saturating_sub(MAX_LOG));
            let read = self.log.read_at(&mut buffer, self.offset);
            let len = read.map_err(Error::system("read the log"))?;
            if len > 0 {
                let piece = (self.offset, Bytes::copy_from_slice(&buffer[..len]));
                self.offset += len as u64;
                return Ok(Some((piece, self)));
            }
            let Some((vmm, notifier)) = &self.follow else { return Ok(None) };
            let has_ended = tokio::select! {
                ready = notifier.readable() => ready.map(|mut it| it.clear_ready()).is_err(),
                _ = vmm.ended() => true,
                () = sleep_until_time(self.until) => true,
            };
            if has_ended {
                self.follow = None;
            }
        }
    }
}

impl Console {
    pub(crate) fn of(vmm: &VmmProcess) -> Self {
        Self { name: vmm.name.clone(), dir: vmm.dir().clone(), vmm: Ok(vmm.clone()) }
    }

    pub(crate) fn of_ended(name: Name, dir: Arc<VmDir>, exit: &ExitRecord) -> Self {
        Self { name, dir, vmm: Err(exit.reason.clone()) }
    }

    /// Streams the log from `offset` on. With `follow`, the stream ends only after the VMM has.
    pub async fn read(
        &self,
        offset: u64,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        Ok(self.read_pieces(offset, follow, None).await?.map_ok(|(_, bytes)| bytes))
    }

    /// Like `read`, with the offset of each piece. It follows the log no longer than `until`.
    pub(super) async fn read_pieces(
        &self,
        offset: u64,
        follow: bool,
        until: Option<SystemTime>,
    ) -> Result<impl Stream<Item = Result<(u64, Bytes)>> + use<>> {
        let mut reader = LogReader { log: self.open_log()?, offset, follow: None, until };
        if follow && let Ok(vmm) = &self.vmm {
            match vmm.call("follow", |vmm| vmm.console_notifier()).await {
                Ok(fd) => {
                    let notifier = watch_readable(fd).map_err(Error::system("follow the log"))?;
                    reader.follow = Some((vmm.clone(), notifier));
                }
                Err(Error::VmEnded { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(stream::try_unfold(reader, LogReader::next))
    }

    /// Types `bytes`. Returns the offset in the log at which the guest's answer will start.
    pub async fn send_input(&self, bytes: Vec<u8>) -> Result<u64> {
        let name = self.name.clone();
        let vmm = match &self.vmm {
            Ok(vmm) => vmm,
            Err(reason) => return Err(Error::VmEnded { name, reason: reason.clone() }),
        };
        let offset = length(&self.open_log()?)?;
        let is_taken = vmm.call("write to", move |vmm| vmm.console_input(bytes)).await?;
        is_taken.then_some(offset).ok_or(Error::ConsoleFull(name))
    }

    /// Waits for a line that matches, from `offset` on. Returns false if the VM ends first.
    pub(crate) async fn wait_for_line(&self, pattern: &Regex, offset: u64) -> Result<bool> {
        let (mut log, mut lines) = (pin!(self.read(offset, true).await?), LineMatcher::default());
        while let Some(bytes) = log.try_next().await? {
            if lines.find(&bytes, pattern).is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The offset at which the next output will be.
    pub(crate) fn end(&self) -> Result<u64> {
        length(&self.open_log()?)
    }

    /// The end of the log, formatted to go under an error message. It is empty if the log is gone.
    pub async fn last_lines(&self) -> String {
        let read = async {
            let start = length(&self.open_log()?)?.saturating_sub(READ_SIZE as u64);
            self.read(start, false).await?.map_ok(Vec::from).try_concat().await
        };
        let text = read.await.unwrap_or_default();
        // A guest must not get to steer the terminal through an error message.
        let shown = |line: &str| format!("\n  | {}", line.replace(char::is_control, ""));
        relevant_lines(&String::from_utf8_lossy(&text)).into_iter().map(shown).collect()
    }

    /// The log is gone once its VM has been stopped or replaced, which is then the error.
    pub(super) fn open_log(&self) -> Result<File> {
        self.dir.open_console_log().map_err(|error| {
            let reason = match &self.vmm {
                Ok(vmm) => vmm.exit().map(|exit| exit.reason),
                Err(reason) => Some(reason.clone()),
            };
            reason.map_or(error, |reason| Error::VmEnded { name: self.name.clone(), reason })
        })
    }
}

fn length(log: &File) -> Result<u64> {
    Ok(log.metadata().map_err(Error::system("examine the log"))?.len())
}

/// The last lines of a log, or those that lead up to a panic. Linux names a fault and its place
/// many lines before it panics, so those lines are kept too.
fn relevant_lines(log: &str) -> Vec<&str> {
    const LINES: usize = 10;
    const FAULT: [&str; 3] = ["BUG: ", "Oops: ", "RIP: "];
    let mut lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    let panic = lines.iter().position(|line| line.contains("Kernel panic"));
    lines.truncate(panic.map_or(usize::MAX, |panic| panic + 1));
    let last = lines.split_off(lines.len().saturating_sub(LINES));
    lines.retain(|line| panic.is_some() && FAULT.iter().any(|word| line.contains(word)));
    [&lines[lines.len().saturating_sub(LINES)..], &last].concat()
}

/// Matches complete lines in a stream of console output.
#[derive(Default)]
pub struct LineMatcher {
    /// The line that is not complete yet.
    current: Vec<u8>,
}

impl LineMatcher {
    /// Only so many bytes of a line are matched.
    const MAX_LEN: usize = 64 << 10;

    /// Takes more output. If that completes a line that matches, returns the number of bytes up to
    /// that line's end. A line is matched without its CR and LF.
    pub fn find(&mut self, bytes: &[u8], pattern: &Regex) -> Option<usize> {
        for (count, &byte) in (1..).zip(bytes) {
            match byte {
                b'\n' if pattern.is_match(&std::mem::take(&mut self.current)) => {
                    return Some(count);
                }
                b'\n' | b'\r' => {}
                _ if self.current.len() < Self::MAX_LEN => self.current.push(byte),
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_shown_with_the_fault_that_led_to_it() {
        let (fault, dump) = ("Oops: int3\nCPU: 0\nRIP: 0010:place\n", "register\n\n".repeat(20));
        let panic = format!("booting\n{fault}{dump}Kernel panic\nRebooting\n");
        let expected =
            [&["Oops: int3", "RIP: 0010:place"], &["register"; 9][..], &["Kernel panic"]];
        assert_eq!(relevant_lines(&panic), expected.concat());
        assert_eq!(relevant_lines(&format!("{fault}{dump}")), ["register"; 10]);
        let after_warnings = "RIP: 0010:warning\n".repeat(20) + &panic;
        assert_eq!(relevant_lines(&after_warnings)[8..], expected.concat());
    }

    #[test]
    fn a_line_matches_only_once_it_is_complete() {
        let (pattern, mut lines) = (Regex::new("^OK 1$").unwrap(), LineMatcher::default());
        assert_eq!(lines.find(b"OK 1", &pattern), None);
        assert_eq!(lines.find(b"2\r\nOK", &pattern), None);
        assert_eq!(lines.find(b" 1\r\nmore", &pattern), Some(4));
    }
}

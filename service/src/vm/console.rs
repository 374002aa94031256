//! A VM's serial console: its log, and the way in.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use mvm_vmm::MAX_LOG;
use regex::bytes::Regex;
use tokio::io::unix::AsyncFd;

use super::Vm;
use super::watched::watch_readable;
use crate::error::{Error, Result};

const READ_SIZE: usize = 64 << 10;

struct Reader {
    vm: Arc<Vm>,
    log: File,
    offset: u64,
    /// `None` once no more output is to be waited for.
    bell: Option<AsyncFd<OwnedFd>>,
}

impl Reader {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>> {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            let end = self.log.metadata().map_err(Error::system("examine the log"))?.len();
            self.offset = self.offset.max(end.saturating_sub(MAX_LOG));
            let len = self
                .log
                .read_at(&mut buffer, self.offset)
                .map_err(Error::system("read the log"))?;
            if len > 0 {
                self.offset += len as u64;
                return Ok(Some((Bytes::copy_from_slice(&buffer[..len]), self)));
            }
            let Some(bell) = &self.bell else { return Ok(None) };
            let ended = tokio::select! {
                rung = bell.readable() => rung.map(|mut rung| rung.clear_ready()).is_err(),
                _ = self.vm.ended() => true,
            };
            if ended {
                self.bell = None;
            }
        }
    }
}

impl Vm {
    /// The log from `offset` on. With `follow`, it ends only after the VM has.
    pub async fn log(
        self: &Arc<Self>,
        offset: u64,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let path = self.dir.console_log();
        let log = File::open(&path).map_err(Error::file("open", &path))?;
        let mut bell = None;
        if follow {
            match self.call("follow", |vmm| vmm.console_bell()).await {
                Ok(fd) => bell = Some(watch_readable(fd).map_err(Error::system("follow the log"))?),
                Err(Error::VmEnded { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(stream::try_unfold(Reader { vm: self.clone(), log, offset, bell }, Reader::next))
    }

    /// Returns the offset in the log of the output that follows.
    pub async fn send_input(&self, bytes: Vec<u8>) -> Result<u64> {
        let offset = self.log_len()?;
        let taken = self.call("write to", move |vmm| vmm.console_input(bytes)).await?;
        taken.then_some(offset).ok_or_else(|| Error::ConsoleFull(self.name.clone()))
    }

    /// Says whether a line matched before the VM ended.
    pub async fn wait_for_line(self: &Arc<Self>, pattern: &Regex) -> Result<bool> {
        let (mut log, mut lines) = (pin!(self.log(0, true).await?), Lines::default());
        while let Some(bytes) = log.try_next().await? {
            if lines.find(&bytes, pattern).is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn log_len(&self) -> Result<u64> {
        let path = self.dir.console_log();
        Ok(path.metadata().map_err(Error::file("examine", &path))?.len())
    }

    /// The end of the log, to go under an error message.
    pub async fn last_lines(self: &Arc<Self>) -> Result<String> {
        let log = self.log(self.log_len()?.saturating_sub(READ_SIZE as u64), false).await?;
        let text = log.map_ok(Vec::from).try_concat().await?;
        // A guest must not get to steer the terminal through an error message.
        let shown = |line: &str| format!("\n  | {}", line.replace(char::is_control, ""));
        Ok(telling_lines(&String::from_utf8_lossy(&text)).into_iter().map(shown).collect())
    }
}

/// The last lines of a log, or those that lead up to a panic. Linux names a fault and its place
/// many lines before it panics, so those lines are kept too.
fn telling_lines(log: &str) -> Vec<&str> {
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
pub struct Lines {
    current: Vec<u8>,
}

impl Lines {
    /// What a longer line has beyond this is ignored.
    const MAX_LEN: usize = 64 << 10;

    /// Takes more output. If that completes a line that matches, returns how many of the bytes
    /// reach to its end. A line is matched without its CR and LF.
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
        assert_eq!(telling_lines(&panic), expected.concat());
        assert_eq!(telling_lines(&format!("{fault}{dump}")), ["register"; 10]);
        let after_warnings = "RIP: 0010:warning\n".repeat(20) + &panic;
        assert_eq!(telling_lines(&after_warnings)[8..], expected.concat());
    }

    #[test]
    fn a_line_matches_only_once_it_is_complete() {
        let (pattern, mut lines) = (Regex::new("^OK 1$").unwrap(), Lines::default());
        assert_eq!(lines.find(b"OK 1", &pattern), None);
        assert_eq!(lines.find(b"2\r\nOK", &pattern), None);
        assert_eq!(lines.find(b" 1\r\nmore", &pattern), Some(4));
    }
}

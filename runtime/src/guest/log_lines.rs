//! Reads a VM's log as lines, with the times and the streams that the log's index gives them.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use mvm_api::{LogLine, LogStream, ReadLogs, TimeRange, precise_timestamp};
use mvm_vmm::{LogEntry, LogSource, MAX_LOG};
use tokio::task::spawn_blocking;

use super::AGENT_REVISION_2;
use crate::error::{Error, Result};
use crate::vm::{Vm, VmView};
use crate::wall_clock::sleep_until_time;

const READ_SIZE: usize = 64 << 10;

impl Vm {
    /// Streams the lines of the log, in batches. With `follow`, the stream goes on through sleeps.
    pub async fn log_lines(
        &self,
        ReadLogs { tail, times, follow }: ReadLogs,
    ) -> Result<impl Stream<Item = Result<Vec<LogLine>>> + use<>> {
        let (view, mut offset) = (self.view(), 0);
        if let Some(count) = tail {
            let log = view.console().open_log()?;
            let found = spawn_blocking(move || start_of_last_lines(&log, count)).await?;
            offset = found.map_err(Error::system("read the log"))?;
        }
        let pieces = view.console().read_pieces(offset, follow, times.until).await?.boxed();
        let mut splitter = LineSplitter::new(&view, times)?;
        let reader = Pieces { vm: follow.then(|| self.clone()), view, pieces, offset, times };
        Ok(stream::try_unfold(reader, Pieces::next).map(move |piece| {
            let (offset, bytes) = piece?;
            splitter.split(offset, &bytes).map_err(Error::system("read the log's index"))
        }))
    }
}

/// Reads a log through the processes of its VM, which all write to the same files.
struct Pieces {
    /// The VM, if it is followed.
    vm: Option<Vm>,
    view: VmView,
    /// What the process in `view` writes, with the offsets.
    pieces: BoxStream<'static, Result<(u64, Bytes)>>,
    offset: u64,
    times: TimeRange,
}

impl Pieces {
    async fn next(mut self) -> Result<Option<((u64, Bytes), Self)>> {
        loop {
            if let Some((offset, bytes)) = self.pieces.try_next().await? {
                self.offset = offset + bytes.len() as u64;
                return Ok(Some(((offset, bytes), self)));
            }
            let Some(vm) = &self.vm else { return Ok(None) };
            let woken = tokio::select! {
                woken = vm.woken_after(&self.view) => woken,
                () = sleep_until_time(self.times.until) => None,
            };
            let Some(view) = woken else { return Ok(None) };
            let console = view.console();
            self.pieces = console.read_pieces(self.offset, true, self.times.until).await?.boxed();
            self.view = view;
        }
    }
}

/// The offset at which the last `count` lines begin. A line that has not ended yet counts.
fn start_of_last_lines(log: &File, count: u64) -> io::Result<u64> {
    let len = log.metadata()?.len();
    if count == 0 {
        return Ok(len);
    }
    let (oldest, mut buffer, mut left) = (len.saturating_sub(MAX_LOG), vec![0; READ_SIZE], count);
    // A line feed at the very end begins no line.
    let mut end = len.saturating_sub(1);
    while end > oldest {
        let piece = &mut buffer[..READ_SIZE.min((end - oldest).try_into().unwrap_or(READ_SIZE))];
        end -= piece.len() as u64;
        log.read_exact_at(piece, end)?;
        for (position, _) in piece.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            left -= 1;
            if left == 0 {
                return Ok(end + position as u64 + 1);
            }
        }
    }
    Ok(oldest)
}

struct LineSplitter {
    index: Index,
    /// The stream that serial output is shown in.
    serial: LogStream,
    /// The time of the bytes that no entry covers. They are shown as standard output.
    unindexed_time: SystemTime,
    times: TimeRange,
}

impl LineSplitter {
    fn new(vm: &VmView, times: TimeRange) -> Result<Self> {
        // Beside an agent that records its command's output, the serial console has only the
        // messages of the kernel and the agent.
        let is_recorded = vm.record.agent_revision >= AGENT_REVISION_2;
        Ok(Self {
            index: Index::new(vm.dir.open_console_index()?),
            serial: if is_recorded { LogStream::Stderr } else { LogStream::Stdout },
            unindexed_time: vm.record.created,
            times,
        })
    }

    /// Splits the log's `bytes` at `offset`. A line has the time of its first byte.
    fn split(&mut self, mut offset: u64, mut bytes: &[u8]) -> io::Result<Vec<LogLine>> {
        // The VMM writes an entry before its bytes, so the index covers these by now.
        self.index.refresh()?;
        let mut lines: Vec<(SystemTime, LogStream, Vec<u8>)> = Vec::new();
        while !bytes.is_empty() {
            let (entry, len) = self.index.run_at(offset)?;
            let time = entry.map_or(self.unindexed_time, |entry| entry.time);
            let stream = match entry.map(|entry| entry.source) {
                Some(LogSource::Serial) => self.serial,
                Some(LogSource::Stderr) => LogStream::Stderr,
                Some(LogSource::Stdout) | None => LogStream::Stdout,
            };
            let (run, rest) = bytes.split_at(len.min(bytes.len()));
            for part in run.split_inclusive(|&byte| byte == b'\n') {
                match lines.last_mut() {
                    Some((_, own, line)) if *own == stream && !line.ends_with(b"\n") => {
                        line.extend(part)
                    }
                    _ => lines.push((time, stream, part.to_vec())),
                }
            }
            (offset, bytes) = (offset + run.len() as u64, rest);
        }
        let line = |(time, stream, bytes): (_, _, Vec<u8>)| LogLine {
            time: precise_timestamp(time),
            stream,
            text: String::from_utf8_lossy(&bytes).into_owned(),
            bytes_base64: str::from_utf8(&bytes).is_err().then(|| BASE64_STANDARD.encode(&bytes)),
        };
        Ok(lines.into_iter().filter(|(time, ..)| self.times.contains(*time)).map(line).collect())
    }
}

/// Walks forward through the log's index. The VMM writes that file, so it may hold anything.
struct Index {
    file: Option<File>,
    /// The next byte to read, and the end of the file as it was last seen.
    position: u64,
    end: u64,
    current: Option<LogEntry>,
    upcoming: VecDeque<LogEntry>,
}

impl Index {
    fn new(file: Option<File>) -> Self {
        Self { file, position: 0, end: 0, current: None, upcoming: VecDeque::new() }
    }

    /// Learns how far the file has grown, and skips what has been trimmed from it.
    fn refresh(&mut self) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let len = file.metadata()?.len();
        self.end = len - len % LogEntry::SIZE as u64;
        self.position = self.position.max(self.end.saturating_sub(MAX_LOG));
        Ok(())
    }

    /// The entry that covers `offset`, and how many bytes from there on it covers at most.
    fn run_at(&mut self, offset: u64) -> io::Result<(Option<LogEntry>, usize)> {
        loop {
            match (self.upcoming.front(), &self.file) {
                (Some(next), _) if next.offset > offset => {
                    let len = (next.offset - offset).try_into().unwrap_or(usize::MAX);
                    return Ok((self.current, len));
                }
                (Some(_), _) => self.current = self.upcoming.pop_front(),
                (None, Some(file)) if self.position < self.end => {
                    let left = (self.end - self.position).try_into().unwrap_or(READ_SIZE);
                    let mut bytes = vec![0; READ_SIZE.min(left)];
                    file.read_exact_at(&mut bytes, self.position)?;
                    self.position += bytes.len() as u64;
                    self.upcoming.extend(bytes.as_chunks().0.iter().filter_map(LogEntry::decode));
                }
                (None, _) => return Ok((self.current, usize::MAX)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn file(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).map(|()| file).unwrap()
    }

    #[test]
    fn the_last_lines_are_found_across_reads_and_an_unfinished_line_counts() {
        let long = format!("a\n{}\nb\n", "x".repeat(3 * READ_SIZE));
        for (log, count, start) in [
            ("", 1, 0),
            ("a\nb\n", 0, 4),
            ("a\nb\n", 1, 2),
            ("a\nb", 1, 2),
            ("a\n\n\n", 2, 2),
            ("a\nb\n", u64::MAX, 0),
            (&long, 2, 2),
        ] {
            assert_eq!(start_of_last_lines(&file(log.as_bytes()), count).unwrap(), start);
        }
    }

    #[test]
    fn a_line_has_the_time_and_the_stream_of_its_first_byte_and_a_log_may_lack_an_index() {
        use LogSource::*;
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let entries = [(4, 2, Stdout), (6, 3, Stdout), (12, 4, Stderr), (14, 5, Serial)]
            .map(|(offset, time, source)| LogEntry { offset, time: at(time), source }.encode());
        let split = |index: Option<File>, since| {
            let (index, times) = (Index::new(index), TimeRange { since, until: None });
            let mut splitter =
                LineSplitter { index, serial: LogStream::Stderr, unindexed_time: at(1), times };
            let lines = splitter.split(0, b"old\none\ntwo\n\xff\nboot").unwrap().into_iter();
            let show = |it: LogLine| {
                format!(
                    "{} {:?} {}",
                    &it.time[18..19],
                    it.stream,
                    it.bytes_base64.unwrap_or(it.text)
                )
            };
            lines.map(show).collect::<Vec<_>>()
        };
        let all = [
            "1 Stdout old\n",
            "2 Stdout one\n",
            "3 Stdout two\n",
            "4 Stderr /wo=",
            "5 Stderr boot",
        ];
        assert_eq!(split(Some(file(entries.as_flattened())), None), all);
        assert_eq!(split(Some(file(entries.as_flattened())), Some(at(3))), all[2..]);
        assert!(split(None, None).iter().all(|line| line.starts_with("1 Stdout")));
    }
}

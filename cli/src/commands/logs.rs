//! `mvm logs`: prints a VM's standard output and standard error, each on its own stream.

use std::io::{self, Write};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_api::{ErrorCode, LogLine, LogQuery, LogStream, Name, ReadLogs};
use mvm_client::Client;
use serde_json::json;

use crate::args::Logs;
use crate::output::{self, Output};

/// Prints lines as they come. With `--json`, it keeps them for the document instead.
#[derive(Default)]
struct Printer {
    has_timestamps: bool,
    /// For each stream: whether its last line has not ended yet.
    is_mid_line: [bool; 2],
    /// Consecutive bytes of one stream, which are written at once.
    runs: Vec<(LogStream, Vec<u8>)>,
}

pub async fn run(client: &Client, out: Output, args: Logs) -> Result<()> {
    let Logs { follow, tail, times, timestamps, vm } = args;
    let request = ReadLogs { tail: tail.and_then(|it| it.0), times: times.into(), follow };
    let is_whole_log =
        request.tail.is_none() && request.times.since.or(request.times.until).is_none();
    let mut printer = Printer { has_timestamps: timestamps, ..Printer::default() };
    match client.read_logs(&vm, &request).await {
        Ok(mut log) => {
            while let Some(lines) = log.next_batch().await? {
                lines.into_iter().try_for_each(|line| printer.add(line))?;
                printer.flush(out)?;
            }
        }
        // A daemon from before an upgrade has only the console's route.
        Err(error) if error.code() == Some(ErrorCode::NotFound) && is_whole_log && !timestamps => {
            let mut log = client.read_console(&vm, &LogQuery { offset: 0, follow }).await?;
            while let Some(bytes) = log.chunk().await? {
                printer.runs.push((LogStream::Stdout, bytes.into()));
                printer.flush(out)?;
            }
        }
        Err(error) => return Err(error.into()),
    }
    out.show(&printer.document(&vm), |_| String::new())
}

impl Printer {
    fn add(&mut self, LogLine { time, stream, text, bytes_base64 }: LogLine) -> Result<()> {
        let mut bytes =
            bytes_base64.map_or(Ok(text.into_bytes()), |it| BASE64_STANDARD.decode(it))?;
        let is_mid_line = &mut self.is_mid_line[usize::from(stream == LogStream::Stderr)];
        if !std::mem::replace(is_mid_line, !bytes.ends_with(b"\n")) && self.has_timestamps {
            bytes.splice(..0, format!("{time} ").into_bytes());
        }
        match self.runs.last_mut() {
            Some((own, run)) if *own == stream => run.extend(bytes),
            _ => self.runs.push((stream, bytes)),
        }
        Ok(())
    }

    fn flush(&mut self, out: Output) -> Result<()> {
        if out.json {
            return Ok(());
        }
        self.runs.drain(..).try_for_each(|(stream, bytes)| match stream {
            LogStream::Stdout => output::write_stdout(&bytes),
            LogStream::Stderr => Ok(io::stderr().write_all(&bytes)?),
        })
    }

    fn document(&self, name: &Name) -> serde_json::Value {
        let text = |only: Option<LogStream>| {
            let runs = self.runs.iter().filter(|(own, _)| only.is_none_or(|only| only == *own));
            let bytes: Vec<u8> = runs.flat_map(|(_, bytes)| bytes).copied().collect();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let [stdout, stderr] = [LogStream::Stdout, LogStream::Stderr].map(|it| text(Some(it)));
        json!({ "name": name, "output": text(None), "stdout": stdout, "stderr": stderr })
    }
}

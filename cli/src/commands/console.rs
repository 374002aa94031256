//! A VM's serial console: `mvm console`, and a foreground `mvm run` without an image.

use std::future;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::{Result, bail};
use mvm_api::{ErrorCode, LogQuery, Name, VmState};
use mvm_client::{Client, Reply};
use mvm_lab::RawMode;
use mvm_runtime::LineMatcher;
use regex::bytes::Regex;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::termination_signal;
use crate::args::Console;
use crate::output::{self, Output};

/// Ctrl-], which detaches from the console.
const ESCAPE_KEY: u8 = 0x1d;
/// After piped input has ended, this much silence counts as the end of the guest's answer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// When [`attach`] returns. It always returns at the VM's end, and at the escape key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Stay attached even after standard input has ended.
    VmEnds,
    /// Also return once standard input has ended and the guest has gone quiet.
    InputEnds,
}

pub async fn run(client: &Client, out: Output, args: Console) -> Result<()> {
    let name = &args.vm;
    let input = args.send.map(|text| [text.into_vec(), vec![b'\n']].concat());
    let mut output = Vec::new();
    match (input, args.expect) {
        (input, Some(pattern)) => {
            let keep_or_print = |bytes: &[u8]| {
                if out.json {
                    Ok(io::Write::write_all(&mut output, bytes)?)
                } else {
                    // The exit status must say whether a line matched, even if the pipe is closed.
                    output::write_stdout(bytes).or_else(|error| {
                        if output::is_broken_pipe(&error) { Ok(()) } else { Err(error) }
                    })
                }
            };
            send_and_expect(
                client,
                name,
                &input.unwrap_or_default(),
                &pattern,
                args.timeout,
                keep_or_print,
            )
            .await?;
        }
        (Some(input), None) => drop(send(client, name, &input).await?),
        (None, None) => {
            let offset = send(client, name, b"").await?;
            tokio::select! {
                result = attach(client, out, name, offset, Until::InputEnds) => result?,
                _ = termination_signal()? => {}
            }
        }
    }
    out.show(&json!({ "name": name, "output": String::from_utf8_lossy(&output) }), |_| {
        String::new()
    })
}

/// Types `input`, and passes the output that follows to `sink`, up to the end of the first line
/// that matches `pattern`. If no line matches within `limit`, the error says what state the VM is
/// in.
pub async fn send_and_expect(
    client: &Client,
    name: &Name,
    input: &[u8],
    pattern: &Regex,
    limit: Duration,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let search = async {
        let offset = send(client, name, input).await?;
        let (mut log, mut lines) =
            (open_log(client, name, offset, true).await?, LineMatcher::default());
        while let Some(bytes) = log.chunk().await? {
            let end = lines.find(&bytes, pattern);
            sink(&bytes[..end.unwrap_or(bytes.len())])?;
            if end.is_some() {
                return Ok(true);
            }
        }
        Ok::<_, anyhow::Error>(false)
    };
    if timeout(limit, search).await.unwrap_or(Ok(false))? {
        return Ok(());
    }
    let missed = format!("no line matched {:?}", pattern.as_str());
    let vm = match client.get_vm(name).await {
        Err(error) if error.code() == Some(ErrorCode::NotFound) => {
            bail!("{missed}: the VM {name} was stopped")
        }
        other => other?,
    };
    let limit = humantime::format_duration(limit);
    match (vm.exit_reason, vm.stall_reason) {
        (Some(reason), _) => bail!("{missed}: the VM {name} has ended: {reason}"),
        (_, Some(reason)) => bail!("{missed} in {limit}: the VM {name} is stalled, {reason}"),
        _ if vm.state == VmState::Paused => bail!("{missed} in {limit}: the VM {name} is paused"),
        _ => bail!("{missed} in {limit}; see `mvm logs {name}`"),
    }
}

/// Connects standard input and output to the console, starting at `offset` in the console's log.
pub async fn attach(
    client: &Client,
    out: Output,
    name: &Name,
    mut offset: u64,
    until: Until,
) -> Result<()> {
    let mut log = open_log(client, name, offset, true).await?;
    let raw = io::stdin().is_terminal().then(RawMode::enter).transpose()?;
    if raw.is_some() {
        let effect = if until == Until::VmEnds { "stop it" } else { "leave" };
        output::print_error(&format!("attached to {name}; press Ctrl-] to {effect}"));
    }
    let mut typing = std::pin::pin!(forward_input(client, name, raw.is_some()));
    let mut input_open = true;
    loop {
        let quiet = async {
            if input_open || until == Until::VmEnds {
                future::pending().await
            } else {
                sleep(IDLE_TIMEOUT).await
            }
        };
        tokio::select! {
            bytes = log.chunk() => match bytes {
                Ok(Some(bytes)) => out.guest_output(&bytes).map(|()| offset += bytes.len() as u64)?,
                Ok(None) => return Ok(()),
                // The VM outlives the daemon, and the next daemon adopts it.
                Err(_) => log = reopen_log(client, name, offset).await?,
            },
            escaped = &mut typing, if input_open => match escaped? {
                true => return Ok(()),
                false => input_open = false,
            },
            () = quiet => return Ok(()),
        }
    }
}

/// Sends standard input to the console until the input ends. Returns true if the user pressed the
/// escape key.
async fn forward_input(client: &Client, name: &Name, is_terminal: bool) -> Result<bool> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), [0; 4096]);
    while let Ok(len @ 1..) = stdin.read(&mut buffer).await {
        let escape = buffer[..len].iter().position(|&byte| is_terminal && byte == ESCAPE_KEY);
        let bytes = &buffer[..escape.unwrap_or(len)];
        loop {
            match send(client, name, bytes).await {
                Err(error) if error.code() == Some(ErrorCode::ConsoleFull) => {
                    sleep(Duration::from_millis(20)).await
                }
                Err(error) if error.code() == Some(ErrorCode::VmEnded) => return Ok(false),
                other => break other.map(drop)?,
            }
        }
        if escape.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Types `input`, and returns the offset in the log at which the guest's answer will start.
async fn send(client: &Client, name: &Name, input: &[u8]) -> mvm_client::Result<u64> {
    Ok(client.write_console(name, input).await?.log_offset)
}

async fn open_log(
    client: &Client,
    name: &Name,
    offset: u64,
    follow: bool,
) -> mvm_client::Result<Reply> {
    client.read_console(name, &LogQuery { offset, follow }).await
}

/// Follows the log again after the daemon went away, retrying while connections are lost.
async fn reopen_log(client: &Client, name: &Name, offset: u64) -> mvm_client::Result<Reply> {
    loop {
        match open_log(client, name, offset, true).await {
            Err(mvm_client::Error::ConnectionLost) => {}
            other => return other,
        }
    }
}

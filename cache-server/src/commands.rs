//! Answers the commands on one connection. There is none that lists keys, so only a client that knows a
//! chunk's hash can read its stripes.

use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use crate::entries::Entries;
use crate::resp;

/// How many of a connection's commands run at once, so that their reads from flash overlap.
const PIPELINE: usize = 64;
/// A stripe has up to 17 KiB.
const MAX_WORD: usize = 32 << 10;
/// What a client without the password can take of the server's memory and time.
pub const MAX_PASSWORD: usize = 512;
const AUTH_TIMEOUT: Duration = Duration::from_secs(30);

enum Command {
    /// The start of a value, up to and including the byte at `last`.
    GetRange {
        key: Vec<u8>,
        last: usize,
    },
    Set {
        key: Vec<u8>,
        value: Vec<u8>,
        lifetime: Duration,
    },
    Info,
    /// A command that needs no entry, as its reply.
    Done(Vec<u8>),
}

/// Serves a client until it hangs up or breaks the protocol. With a `password`, it must give that first.
pub(crate) async fn serve(
    mut socket: TcpStream,
    entries: Arc<Entries>,
    password: Option<blake3::Hash>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // A host that has lost its power never closes its connections.
    setsockopt(&socket, sockopt::TcpKeepIdle, &60)?;
    setsockopt(&socket, sockopt::KeepAlive, &true)?;
    let (reader, mut writer) = socket.split();
    let first = Some((BufReader::with_capacity(64 << 10, reader), password.is_none()));
    let auth_deadline = Instant::now() + AUTH_TIMEOUT;
    let commands = stream::unfold(first, |state| async move {
        let (mut reader, mut is_admitted) = state?;
        let read = match is_admitted {
            true => resp::read_command(&mut reader, MAX_WORD).await,
            false => timeout_at(auth_deadline, resp::read_command(&mut reader, MAX_PASSWORD))
                .await
                .ok()?,
        };
        Some(match read.transpose()? {
            Ok(words) => (parse(words, password, &mut is_admitted), Some((reader, is_admitted))),
            Err(error) => (Command::Done(resp::error(&format!("ERR {error}"))), None),
        })
    });
    let commands = commands.then(|command| command.write(entries.clone()));
    let replies = commands.map(|command| command.reply(&entries)).buffered(PIPELINE).boxed();
    let mut batches = replies.ready_chunks(PIPELINE);
    while let Some(batch) = batches.next().await {
        writer.write_all(&batch.concat()).await?;
    }
    Ok(())
}

fn parse(
    mut words: Vec<Vec<u8>>,
    password: Option<blake3::Hash>,
    is_admitted: &mut bool,
) -> Command {
    let number = |word: &[u8]| str::from_utf8(word).ok()?.parse::<u32>().ok();
    let (name, arguments) = words
        .split_first_mut()
        .map(|(name, rest)| (name.to_ascii_uppercase(), rest))
        .unwrap_or_default();
    Command::Done(match (&name[..], arguments) {
        (b"AUTH", [.., given]) => {
            // Hashes are compared in constant time.
            *is_admitted = password.is_none_or(|own| own == blake3::hash(given));
            if *is_admitted {
                resp::status("OK")
            } else {
                resp::error("WRONGPASS the password is wrong")
            }
        }
        _ if !*is_admitted => resp::error("NOAUTH the server needs a password"),
        (b"GETRANGE", [key, first, last])
            if first == b"0"
                && let Some(last) = number(last) =>
        {
            return Command::GetRange { key: take(key), last: last as usize };
        }
        (b"SET", [key, value, unit, seconds])
            if unit.eq_ignore_ascii_case(b"EX")
                && let Some(seconds) = number(seconds) =>
        {
            let lifetime = Duration::from_secs(seconds.into());
            return Command::Set { key: take(key), value: take(value), lifetime };
        }
        // A host's probe, which is meant to store nothing.
        (b"SET", [_, _, only_if_there]) if only_if_there.eq_ignore_ascii_case(b"XX") => resp::nil(),
        (b"INFO", _) => return Command::Info,
        (b"PING", []) => resp::status("PONG"),
        _ => resp::error("ERR this server has only the commands that mvm uses"),
    })
}

impl Command {
    /// Makes the command's change, if it has one. The next command begins only after that.
    async fn write(mut self, entries: Arc<Entries>) -> Self {
        if let Self::Set { key, value, lifetime } = &mut self {
            let (key, value, lifetime) = (take(key), take(value), *lifetime);
            // Writers take turns, and this future stands still while its client does not read.
            let _ = tokio::spawn(async move { entries.set(key, value, lifetime).await }).await;
        }
        self
    }

    async fn reply(self, entries: &Entries) -> Vec<u8> {
        match self {
            Self::GetRange { key, last } => {
                let value = entries.get(&key).await.unwrap_or_default();
                resp::bytes(value.get(..=last).unwrap_or(&value))
            }
            Self::Set { .. } => resp::status("OK"),
            Self::Info => {
                let lines = entries.counters().map(|(name, value)| format!("{name}:{value}\r\n"));
                resp::bytes(lines.concat().as_bytes())
            }
            Self::Done(reply) => reply,
        }
    }
}

//! The commands that the SDKs have started. Each outlives the call that started it, and any number of
//! clients can follow its output.

pub(crate) mod routes;
mod spawn;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::{OptionFuture, join_all};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::Child;
use tokio::sync::{mpsc, watch};

use self::spawn::{Config, Size, Spawned};
pub(crate) use self::spawn::{OOM_SCORE, exec_shell, shell};
use crate::caller::Caller;
use crate::connect::Item;
use crate::error::{Code, Result};

const READ_SIZE: usize = 32 << 10;
/// How many pieces of output may wait for a client. After that the command waits, so none is lost.
const QUEUE_LENGTH: usize = 16;
/// A process that the command has left behind may write for ever, so only so much is read after the exit.
const MAX_READS_AFTER_EXIT: usize = 64;

static PROCESSES: Mutex<BTreeMap<u32, Arc<Process>>> = Mutex::new(BTreeMap::new());

/// The `StartRequest`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

struct Process {
    pid: u32,
    config: Config,
    tag: Option<String>,
    /// Its standard input or its terminal. The lock keeps two clients' writes apart.
    input: tokio::sync::Mutex<Option<AsyncFd<File>>>,
    terminal: Option<File>,
    clients: Mutex<Vec<mpsc::Sender<Item>>>,
}

impl Process {
    /// Starts a command, which is killed after `timeout`. Returns the stream of its events.
    fn start(
        start: Start,
        caller: &Caller,
        timeout: Option<Duration>,
    ) -> Result<mpsc::Receiver<Item>> {
        let Start { process: config, pty, tag, stdin } = start;
        let Spawned { child, input, outputs, terminal } =
            spawn::spawn(&config, caller, pty.map(|it| it.size), stdin.unwrap_or(true))?;
        let pid = child.id().ok_or_else(|| Code::Internal.error("the command has no pid"))?;
        let process = Arc::new(Self {
            pid,
            config,
            tag,
            input: input.into(),
            terminal,
            clients: Mutex::default(),
        });
        PROCESSES.lock().insert(pid, process.clone());
        let events = process.follow();
        tokio::spawn(process.run(child, outputs, timeout));
        Ok(events)
    }

    /// The stream of its events from now on.
    fn follow(&self) -> mpsc::Receiver<Item> {
        let ((sender, events), mut clients) = (mpsc::channel(QUEUE_LENGTH), self.clients.lock());
        let _ = sender.try_send(Item::message(&json!({"event": {"start": {"pid": self.pid}}})));
        clients.retain(|client| !client.is_closed());
        clients.push(sender);
        events
    }

    async fn run(
        self: Arc<Self>,
        mut child: Child,
        outputs: Vec<(&str, AsyncFd<File>)>,
        timeout: Option<Duration>,
    ) {
        let has_exited = watch::Sender::new(false);
        let wait = async {
            let ended = tokio::select! {
                status = child.wait() => status.map_err(Into::into),
                Some(()) = OptionFuture::from(timeout.map(tokio::time::sleep)) => {
                    let _ = (self.signal(Signal::SIGKILL), child.wait().await);
                    Err(Code::DeadlineExceeded.error("the command did not end in time, and was killed"))
                }
            };
            // From here on, its pid may be another process's.
            PROCESSES.lock().remove(&self.pid);
            has_exited.send_replace(true);
            ended
        };
        let relays =
            outputs.into_iter().map(|(name, file)| self.relay(name, file, has_exited.subscribe()));
        let (ended, _) = tokio::join!(wait, join_all(relays));
        if let Ok(status) = &ended {
            self.send(Item::message(&json!({"event": {"end": end_event(*status)}}))).await;
        }
        self.send(Item::End(ended.map(drop))).await;
    }

    /// Sends one output to the clients, up to the last that the command has written before its exit.
    async fn relay(&self, name: &str, file: AsyncFd<File>, mut has_exited: watch::Receiver<bool>) {
        let (mut buffer, mut reads_after_exit) = (vec![0; READ_SIZE], 0);
        while reads_after_exit < MAX_READS_AFTER_EXIT {
            let read = tokio::select! {
                biased;
                true = async { has_exited.wait_for(|&it| it).await.is_ok() } => None,
                read = file.async_io(Interest::READABLE, |mut file| file.read(&mut buffer)) => Some(read),
            };
            reads_after_exit += usize::from(read.is_none());
            match read.unwrap_or_else(|| file.get_ref().read(&mut buffer)) {
                Ok(len @ 1..) => {
                    let data = BASE64_STANDARD.encode(&buffer[..len]);
                    self.send(Item::message(&json!({"event": {"data": {name: data}}}))).await;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => return,
            }
        }
        // The processes that it has left in the background would otherwise die of SIGPIPE.
        tokio::spawn(async move {
            while let Ok(1..) =
                file.async_io(Interest::READABLE, |mut file| file.read(&mut buffer)).await
            {
            }
        });
    }

    async fn send(&self, item: Item) {
        let clients = self.clients.lock().clone();
        for client in clients {
            let _ = client.send(item.clone()).await;
        }
    }

    /// Signals the command's process group, so that a pipeline ends as a whole.
    fn signal(&self, signal: Signal) -> io::Result<()> {
        let pid = Pid::from_raw(self.pid.cast_signed());
        Ok(killpg(pid, signal).or_else(|_| kill(pid, signal))?)
    }

    async fn write(&self, mut bytes: &[u8]) -> Result<()> {
        let input = self.input.lock().await;
        let input = input
            .as_ref()
            .ok_or_else(|| Code::InvalidArgument.error("the command's stdin is not open"))?;
        while !bytes.is_empty() {
            bytes =
                &bytes[input.async_io(Interest::WRITABLE, |mut file| file.write(bytes)).await?..];
        }
        Ok(())
    }
}

/// A command that a signal has ended has the code -1, as in E2B.
fn end_event(status: ExitStatus) -> Value {
    let text = match status.signal().map(Signal::try_from) {
        Some(Ok(signal)) => format!("signal: {signal}"),
        Some(Err(_)) => status.to_string(),
        None => format!("exit status {}", status.code().unwrap_or_default()),
    };
    let error = (!status.success()).then_some(&text);
    json!({"exitCode": status.code().unwrap_or(-1), "exited": status.code().is_some(), "status": text, "error": error})
}

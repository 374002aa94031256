//! Keeps a page handler running, and every restored VM attached to it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use mvm_store::Progress;
use mvm_uffd_handler::{Attachment, Counters, Handler, Source, VmStatus};
use mvm_wire::Error as WireError;
use mvm_wire::{ExitRecord, Process};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Home;
use crate::error::{Error, Result};
use crate::vm::Watched;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A handler that is silent for this long is killed and replaced.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long `ps` waits for the handler before it shows the VMs as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// How many handlers in a row may die under one call.
const ATTEMPTS: u32 = 3;

pub(crate) struct Pager {
    program: PathBuf,
    home: Home,
    handler: Handler,
    /// Locked while a handler is started and given the VMs.
    running: tokio::sync::Mutex<Option<Arc<Watched>>>,
    vms: Mutex<Vec<Weak<Paged>>>,
}

/// A VM that every new handler is given, for as long as this lives.
pub(crate) struct Paged {
    attachment: Attachment,
    /// The last that a handler reported. The next one counts on from there.
    counters: Arc<Mutex<Counters>>,
}

/// What the handler says of its VMs right now.
pub(crate) struct Report {
    pub handler_pid: Option<u32>,
    /// The error is why the handler said nothing.
    vms: Result<HashMap<u32, VmStatus>, String>,
}

impl Report {
    pub fn stall(&self, pid: u32) -> Option<String> {
        match &self.vms {
            Ok(vms) => vms.get(&pid)?.stall.clone(),
            Err(cause) => Some(format!("the page handler does not answer: {cause}")),
        }
    }
}

impl Pager {
    pub fn new(program: PathBuf, home: Home) -> Self {
        let handler = Handler::new(home.handler_socket());
        Self { program, home, handler, running: Default::default(), vms: Mutex::default() }
    }

    /// With `eager`, it returns once the base is full, and reports there on the way.
    pub async fn open_base(
        &self,
        source: &Source,
        eager: Option<Arc<Progress>>,
    ) -> Result<(File, Counters)> {
        let source = source.clone();
        self.call(move |handler| handler.open_base(source.clone(), eager.as_deref())).await
    }

    /// Has the VM served, by this handler and all that follow it.
    pub async fn attach(
        &self,
        attachment: Attachment,
        counters: Arc<Mutex<Counters>>,
    ) -> Result<Arc<Paged>> {
        let paged = self.enrol(attachment, counters);
        let vm = paged.clone();
        self.call(move |handler| vm.attach_to(handler)).await?;
        Ok(paged)
    }

    /// Like `attach`, but leaves it to `supervise`, which must not have begun.
    pub fn enrol(&self, attachment: Attachment, counters: Arc<Mutex<Counters>>) -> Arc<Paged> {
        let paged = Arc::new(Paged { attachment, counters });
        self.vms.lock().push(Arc::downgrade(&paged));
        paged
    }

    /// Also brings each VM's counters up to date.
    pub async fn report(&self) -> Report {
        let ask = async {
            let pid = self.ensure().await.map_err(|error| error.to_string())?.pid;
            Ok((pid, self.status(STATUS_TIMEOUT).await.map_err(|error| error.to_string())))
        };
        match timeout(2 * STATUS_TIMEOUT, ask).await {
            Ok(Ok((pid, vms))) => Report { handler_pid: Some(pid), vms },
            Ok(Err(cause)) => Report { handler_pid: None, vms: Err(cause) },
            Err(_) => Report { handler_pid: None, vms: Err("it is being replaced".to_owned()) },
        }
    }

    /// Replaces the handler whenever it dies or falls silent.
    pub async fn supervise(&self) -> Infallible {
        let mut last_failure = String::new();
        loop {
            match self.ensure().await {
                Ok(running) => {
                    let silence = async {
                        while self.status(SILENCE_LIMIT).await.is_ok() {
                            sleep(HEARTBEAT).await;
                        }
                    };
                    tokio::select! {
                        () = running.ended() => {}
                        () = silence => running.kill().await,
                    }
                    let how = running.process().reap().unwrap_or_else(|| "has ended".to_owned());
                    tracing::warn!("the page handler (pid {}) {how}", running.pid);
                }
                Err(error) => {
                    if last_failure != error.to_string() {
                        last_failure = error.to_string();
                        tracing::error!("{last_failure}");
                    }
                    sleep(HEARTBEAT).await;
                }
            }
        }
    }

    /// Kills the handler, and sees to it that no other is started.
    pub async fn stop(&self) {
        let mut running = self.running.lock().await;
        if let Some(handler) = running.take() {
            handler.kill().await;
            handler.process().reap();
        }
        std::mem::forget(running);
    }

    async fn status(&self, limit: Duration) -> Result<HashMap<u32, VmStatus>, WireError> {
        let handler = self.handler.clone();
        let statuses =
            spawn_blocking(move || handler.status(limit)).await.map_err(io::Error::other)??;
        for vm in self.live_vms() {
            if let Some(status) = statuses.get(&vm.attachment.pid) {
                *vm.counters.lock() = status.counters;
            }
        }
        Ok(statuses)
    }

    /// Makes a call, and makes it again to the next handler if this one dies meanwhile.
    async fn call<T: Send + 'static>(
        &self,
        call: impl Fn(&Handler) -> Result<T, WireError> + Send + Sync + 'static,
    ) -> Result<T> {
        let call = Arc::new(call);
        for _ in 0..ATTEMPTS {
            let running = self.ensure().await?;
            let (handler, call) = (self.handler.clone(), call.clone());
            match spawn_blocking(move || call(&handler)).await? {
                Ok(value) => return Ok(value),
                Err(WireError::Refused(reason)) => return Err(Error::Handler(reason)),
                Err(_) => running.kill().await,
            }
        }
        Err(self.failure("keeps failing"))
    }

    /// The live handler, which is found or started if need be, and has been given every VM.
    async fn ensure(&self) -> Result<Arc<Watched>> {
        let mut slot = self.running.lock().await;
        for _ in 0..ATTEMPTS {
            if let Some(running) = slot.as_ref().filter(|running| !running.process().has_ended()) {
                return Ok(running.clone());
            }
            let running = Arc::new(self.find_or_start().await?);
            let (handler, vms) = (self.handler.clone(), self.live_vms());
            match spawn_blocking(move || hand_over(&handler, &vms)).await? {
                Ok(()) => *slot = Some(running),
                Err(error) => {
                    tracing::warn!("replacing the page handler (pid {}): {error}", running.pid);
                    running.kill().await;
                    running.process().reap();
                }
            }
        }
        slot.clone()
            .filter(|running| !running.process().has_ended())
            .ok_or_else(|| self.failure("keeps failing"))
    }

    /// A handler outlives its service, so there may be one already.
    async fn find_or_start(&self) -> Result<Watched> {
        for attempt in 0..20 {
            if let Ok(pid) = self.handler.pid()
                && let Ok(process) = Process::open(pid)
                && !process.has_ended()
            {
                return Watched::new(pid, process);
            }
            // One that is still starting, or still dying, holds the lock and does not listen.
            sleep(Duration::from_millis(5) * attempt).await;
            let command = self.command()?;
            spawn_blocking(move || start(command))
                .await?
                .map_err(Error::file("start", &self.program))?;
        }
        Err(self.failure("does not start"))
    }

    fn command(&self) -> Result<Command> {
        let path = self.home.log();
        let log = OpenOptions::new().append(true).create(true).open(&path);
        let mut command = Command::new(&self.program);
        command.arg("--socket").arg(self.home.handler_socket());
        command.arg("--cache").arg(self.home.chunk_cache());
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log.map_err(Error::file("open", &path))?);
        command.current_dir("/").process_group(0);
        Ok(command)
    }

    fn live_vms(&self) -> Vec<Arc<Paged>> {
        let mut vms = self.vms.lock();
        vms.retain(|vm| vm.strong_count() > 0);
        vms.iter().filter_map(Weak::upgrade).collect()
    }

    fn failure(&self, what: &str) -> Error {
        Error::Handler(format!("the page handler {what}; see {}", self.home.log().display()))
    }
}

impl Paged {
    fn attach_to(&self, handler: &Handler) -> Result<(), WireError> {
        let counters = *self.counters.lock();
        handler.attach(&self.attachment, counters, SILENCE_LIMIT)
    }
}

/// Returns once the handler listens, or has exited.
fn start(mut command: Command) -> io::Result<()> {
    let mut child = command.spawn()?;
    let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    if BufReader::new(stdout).read_line(&mut String::new())? == 0 {
        child.wait()?;
    }
    Ok(())
}

/// A VM that the handler refuses would wait for ever at its next fault, so it is stopped.
fn hand_over(handler: &Handler, vms: &[Arc<Paged>]) -> Result<(), WireError> {
    handler.status(SILENCE_LIMIT)?;
    for vm in vms {
        match vm.attach_to(handler) {
            Err(WireError::Refused(reason)) => {
                let record =
                    ExitRecord::failure(format!("no handler can serve its memory: {reason}"));
                record.append_to(&vm.attachment.exit).and(vm.attachment.process.kill())?;
            }
            other => other?,
        }
    }
    Ok(())
}

//! The `mvm-uffd-handler` program.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mvm_store::{Progress, Stores, Trace};
use mvm_wire::Channel;
use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};
use tokio::time::timeout;

use crate::bases::Bases;
use crate::guest::Guest;
use crate::prefetch::{Scripts, Source};
use crate::protocol::{OpenBases, Opening, Request, VERSION};
use crate::{Attachment, Counters, Error, VmStatus};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

struct Server {
    runtime: Handle,
    stores: Stores,
    bases: Bases,
    scripts: Scripts,
    guests: Mutex<HashMap<u32, Arc<Guest>>>,
}

/// Serves on `socket` until killed, and prints a line once it listens. Returns at once if another
/// handler has that socket. `cache` is the folder for chunks from remote stores, and `learned` that
/// for the working sets that this host has learned.
pub fn serve(socket: &Path, cache: PathBuf, learned: PathBuf) -> Result<(), Error> {
    mvm_wire::abort_on_panic();
    mvm_wire::raise_descriptor_limit().map_err(Error::system("raise the descriptor limit"))?;
    let lock =
        File::create(socket.with_extension("lock")).map_err(Error::system("open the lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(()),
        other => other.map_err(Error::system("take the lock"))?,
    }
    let listener = mvm_wire::bind(socket).map_err(Error::system("listen"))?;
    // The service that would read this may have died already.
    let _ = writeln!(io::stdout(), "listening");

    let runtime = Runtime::new().map_err(Error::system("start the runtime"))?;
    let server = Arc::new(Server {
        runtime: runtime.handle().clone(),
        stores: Stores::new(cache),
        bases: Bases::default(),
        scripts: Scripts::new(learned),
        guests: Mutex::default(),
    });
    let sweeper = server.clone();
    spawn("sweeper".to_owned(), move || {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            sweeper.bases.sweep();
            sweeper.scripts.sweep();
        }
    })?;
    let failure = mvm_wire::accept_all(listener, move |stream| {
        let channel = Channel::new(stream, VERSION);
        // If the caller has gone, there is no one to tell.
        let _ = server.answer(&channel).or_else(|error| channel.refuse(&error));
    });
    Err(Error::system("accept a connection")(failure))
}

fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name).spawn(body).map(drop).map_err(Error::system("start a thread"))
}

impl Server {
    fn answer(self: &Arc<Self>, channel: &Channel) -> Result<(), Error> {
        match channel.receive()? {
            Request::OpenBases(request) => self.runtime.block_on(self.open_bases(channel, request)),
            Request::Attach { vm, counters, is_new } => {
                Ok(channel.reply(&self.attach(*vm, counters, is_new)?)?)
            }
            Request::Trace(pid) => Ok(channel.reply(&self.trace(pid)?)?),
            Request::Forget(snapshot) => Ok(channel.reply(&self.scripts.forget(snapshot))?),
            Request::Status => Ok(channel.reply(&self.status())?),
        }
    }

    async fn open_bases(&self, channel: &Channel, request: OpenBases) -> Result<(), Error> {
        let OpenBases { store, maps, eager } = request;
        let (store, progress) = (self.stores.open(&store).await?, Progress::default());
        // They are all held until the reply, so that none is swept while another loads.
        let sources = maps.into_iter().map(|map| {
            let base = self.bases.open(&store, &map)?;
            Ok((base.clone(), base.reader(store.clone(), map)))
        });
        let sources: Vec<Source> = sources.collect::<Result<_, Error>>()?;
        for (base, reader) in sources.iter().filter(|_| eager) {
            let mut loading = pin!(base.load_all(reader, &progress));
            while timeout(PROGRESS_INTERVAL, &mut loading).await.ok().transpose()?.is_none() {
                channel
                    .reply(&Opening::Loading { done: progress.done(), total: progress.total() })?;
            }
        }
        let files = sources.iter().map(|(base, _)| base.read_only.clone()).collect();
        Ok(channel.reply(&Opening::Done(files, store.traffic().into()))?)
    }

    fn attach(
        self: &Arc<Self>,
        vm: Attachment,
        counters: Counters,
        is_new: bool,
    ) -> Result<(), Error> {
        let (pid, store) = (vm.pid, self.runtime.block_on(self.stores.open(&vm.store))?);
        let guest = Arc::new(Guest::new(vm, store, &self.bases, counters)?);
        let mut guests = self.guests.lock();
        if guests.get(&pid).is_some_and(|served| !served.vm.process.has_ended()) {
            return Ok(());
        }
        if is_new {
            guest.prefetch(&self.scripts, &self.runtime);
        }
        let (server, served) = (self.clone(), guest.clone());
        spawn(format!("vm-{pid}"), move || {
            served.serve(&server.runtime);
            server.guests.lock().retain(|_, guest| !Arc::ptr_eq(guest, &served));
        })?;
        guests.insert(pid, guest);
        Ok(())
    }

    fn trace(&self, pid: u32) -> Result<Trace, Error> {
        let log = self.guests.lock().get(&pid).and_then(|guest| guest.log());
        Ok(log.ok_or(Error::NotRecording)?.trace())
    }

    fn status(&self) -> HashMap<u32, VmStatus> {
        self.guests.lock().iter().map(|(&pid, guest)| (pid, guest.status())).collect()
    }
}

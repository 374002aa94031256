//! The `mvm-uffd-handler` program.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mvm_store::{MapRoot, Progress, StoreConfig, Stores};
use mvm_wire::{Channel, Fd};
use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};
use tokio::time::timeout;

use crate::bases::Bases;
use crate::guest::Guest;
use crate::protocol::{Opening, Request, VERSION};
use crate::{Attachment, Counters, Error, VmStatus};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

struct Server {
    runtime: Handle,
    stores: Stores,
    bases: Bases,
    guests: Mutex<HashMap<u32, Arc<Guest>>>,
}

/// Serves on `socket` until killed, and prints a line once it listens. Returns at once if another
/// handler has that socket. `cache` is the folder for chunks from remote stores.
pub fn serve(socket: &Path, cache: PathBuf) -> Result<(), Error> {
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
        guests: Mutex::default(),
    });
    let sweeper = server.clone();
    spawn("sweeper".to_owned(), move || {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            sweeper.bases.sweep();
        }
    })?;
    loop {
        let (stream, _) = listener.accept().map_err(Error::system("accept a connection"))?;
        let (channel, server) = (Channel::new(stream, VERSION), server.clone());
        spawn("request".to_owned(), move || {
            if let Err(error) = server.answer(&channel) {
                // If the caller has gone, there is no one to tell.
                let _ = channel.refuse(&error);
            }
        })?;
    }
}

fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name).spawn(body).map(drop).map_err(Error::system("start a thread"))
}

impl Server {
    fn answer(self: &Arc<Self>, channel: &Channel) -> Result<(), Error> {
        match channel.receive()? {
            Request::OpenBases { store, maps, eager } => {
                self.runtime.block_on(self.open_bases(channel, &store, maps, eager))
            }
            Request::Attach { vm, counters } => Ok(channel.reply(&self.attach(vm, counters)?)?),
            Request::Status => Ok(channel.reply(&self.status())?),
        }
    }

    async fn open_bases(
        &self,
        channel: &Channel,
        store: &StoreConfig,
        maps: Vec<MapRoot>,
        eager: bool,
    ) -> Result<(), Error> {
        let (store, progress) = (self.stores.open(store).await?, Progress::default());
        // They are all held until the reply, so that none is swept while another loads.
        let bases = maps.iter().map(|map| self.bases.open(&store, map));
        let bases: Vec<_> = bases.collect::<Result<_, _>>()?;
        for (base, map) in bases.iter().zip(maps).filter(|_| eager) {
            let reader = base.reader(store.clone(), map);
            let mut loading = pin!(base.load_all(&reader, &progress));
            while timeout(PROGRESS_INTERVAL, &mut loading).await.ok().transpose()?.is_none() {
                channel
                    .reply(&Opening::Loading { done: progress.done(), total: progress.total() })?;
            }
        }
        let files = bases.iter().map(|base| base.read_only().map(Fd::new));
        Ok(channel
            .reply(&Opening::Done(files.collect::<Result<_, _>>()?, store.traffic().into()))?)
    }

    fn attach(self: &Arc<Self>, vm: Attachment, counters: Counters) -> Result<(), Error> {
        let (pid, store) = (vm.pid, self.runtime.block_on(self.stores.open(&vm.store))?);
        let guest = Arc::new(Guest::new(vm, store, &self.bases, counters)?);
        let mut guests = self.guests.lock();
        if guests.get(&pid).is_some_and(|served| !served.vm.process.has_ended()) {
            return Ok(());
        }
        let (server, served) = (self.clone(), guest.clone());
        spawn(format!("vm-{pid}"), move || {
            served.serve(&server.runtime);
            server.guests.lock().retain(|_, guest| !Arc::ptr_eq(guest, &served));
        })?;
        guests.insert(pid, guest);
        Ok(())
    }

    fn status(&self) -> HashMap<u32, VmStatus> {
        self.guests.lock().iter().map(|(&pid, guest)| (pid, guest.status())).collect()
    }
}

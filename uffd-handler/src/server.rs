//! The `mvm-uffd-handler` program: it answers the daemon's requests, and runs a thread for each VM.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::future::join_all;
use mvm_store::{Hold, LEAF_BYTES, MapRoot, Progress, Store, Stores, Trace};
use mvm_wire::Channel;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::{Handle, Runtime};
use tokio::time::timeout;

use crate::bases::Bases;
use crate::cold_starts::ColdStarts;
use crate::guest::Guest;
use crate::meter::FaultMeter;
use crate::prefetch::{BaseSource, PrefetchPlans};
use crate::protocol::{OpenBases, OpenReply, REVISION, Request, VERSION};
use crate::{Attachment, CacheReport, Counters, Error, Limits, Opened, VmStatus};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The state of the handler's process.
struct Server {
    runtime: Handle,
    stores: Stores,
    bases: Bases,
    plans: PrefetchPlans,
    /// The cold starts, and their limit.
    cold_starts: Mutex<(ColdStarts, usize)>,
    faults: Arc<FaultMeter>,
    /// Held shared from when a VM takes its leases until it is in `guests`, so that `release` does
    /// not take those leases for idle ones.
    attaching: RwLock<()>,
    guests: Mutex<HashMap<u32, Arc<Guest>>>,
}

/// Serves on `socket` until killed, and prints a line once it listens. Returns at once if another
/// handler has that socket.
///
/// `cache` is the folder for chunks from remote stores, and `learned` is the folder for the working
/// sets that this host has learned. `known_stores` is passed to `Stores::remembering_in`.
pub fn serve(
    socket: &Path,
    cache: PathBuf,
    learned: PathBuf,
    known_stores: Option<PathBuf>,
) -> Result<(), Error> {
    mvm_wire::abort_on_panic();
    mvm_wire::raise_descriptor_limit().map_err(Error::system("raise the descriptor limit"))?;
    let lock =
        File::create(socket.with_extension("lock")).map_err(Error::system("open the lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(()),
        other => other.map_err(Error::system("take the lock"))?,
    }
    let listener = mvm_wire::bind(socket).map_err(Error::system("listen"))?;
    // The daemon that would read this line may have died already.
    let _ = writeln!(io::stdout(), "listening");

    let runtime = Runtime::new().map_err(Error::system("start the runtime"))?;
    let server = Arc::new(Server {
        runtime: runtime.handle().clone(),
        stores: known_stores.into_iter().fold(Stores::new(cache), Stores::remembering_in),
        bases: Bases::new(),
        cold_starts: Mutex::new((ColdStarts::default(), usize::MAX)),
        faults: Arc::default(),
        attaching: RwLock::default(),
        plans: PrefetchPlans::new(learned),
        guests: Mutex::default(),
    });
    let sweeper = server.clone();
    spawn("sweeper".to_owned(), move || {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            sweeper.bases.sweep();
            sweeper.plans.sweep();
        }
    })?;
    let failure = mvm_wire::accept_all(listener, move |stream| {
        let channel = Channel::new(stream, VERSION);
        // If the caller has gone, there is no one to tell.
        let _ = server.answer(&channel).or_else(|error| channel.refuse(error.kind(), &error));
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
            Request::Forget(snapshot) => Ok(channel.reply(&self.plans.forget(snapshot))?),
            Request::HasWorkingSet(snapshot) => Ok(channel.reply(&self.plans.is_loaded(snapshot))?),
            Request::Revision => Ok(channel.reply(&REVISION)?),
            Request::Status => Ok(channel.reply(&self.status())?),
            Request::Tune(limits) => Ok(channel.reply(&self.tune(&limits))?),
            Request::Caches => Ok(channel.reply(&self.caches())?),
            Request::Release => Ok(channel.reply(&self.release())?),
            Request::FlushCache => {
                Ok(channel.reply(&self.runtime.block_on(self.stores.flush_cache()))?)
            }
        }
    }

    async fn open_bases(&self, channel: &Channel, request: OpenBases) -> Result<(), Error> {
        let OpenBases { store, maps, eager, prefetch } = request;
        let (store, progress) = (self.stores.open(&store).await?, Progress::default());
        let needed = maps.iter().map(|map| map.leaves().count() as u64 * LEAF_BYTES);
        let (needed, budget) = (if eager { needed.sum() } else { 0 }, self.bases.budget.limit());
        if needed > budget {
            return Ok(channel.reply(&OpenReply::Done(Opened::OverBudget { needed, budget }))?);
        }
        // All the bases are held until the reply, so that none is swept while another loads.
        let opening = Arc::new(());
        let sources = match self.admit(&store, maps, &opening)? {
            Ok(sources) => sources,
            Err(count) => return Ok(channel.reply(&OpenReply::Done(Opened::Busy(count)))?),
        };
        for (base, reader) in sources.iter().filter(|_| eager) {
            let mut loading = pin!(base.load_all(reader, &progress));
            while timeout(PROGRESS_INTERVAL, &mut loading).await.ok().transpose()?.is_none() {
                channel.reply(&OpenReply::Loading {
                    done: progress.done(),
                    total: progress.total(),
                })?;
            }
        }
        let files = sources.iter().map(|(base, _)| base.read_only.clone()).collect();
        let opened = Opened::Bases(files, store.traffic().into());
        if let Some(snapshot) = prefetch.filter(|_| !eager) {
            self.plans.open_ahead(snapshot, sources, &self.runtime);
        }
        Ok(channel.reply(&OpenReply::Done(opened))?)
    }

    /// Opens the bases of `maps`. If that would be one cold start too many, the inner error is the
    /// number of cold starts under way.
    fn admit(
        &self,
        store: &Store,
        maps: Vec<MapRoot>,
        opening: &Arc<()>,
    ) -> Result<Result<Vec<BaseSource>, usize>, Error> {
        let (starts, limit) = &mut *self.cold_starts.lock();
        let cold = maps.iter().position(|map| store.is_remote() && !self.bases.has(store, map));
        if let Some(count) =
            cold.map(|_| starts.count(&self.live_guests())).filter(|count| count >= limit)
        {
            return Ok(Err(count));
        }
        let sources = maps.into_iter().map(|map| {
            let base = self.bases.open(store, &map)?;
            Ok((base.clone(), base.reader(store.clone(), map)))
        });
        let sources: Vec<BaseSource> = sources.collect::<Result<_, Error>>()?;
        cold.into_iter().for_each(|position| starts.begin(&sources[position].0, opening));
        Ok(Ok(sources))
    }

    fn tune(&self, limits: &Limits) {
        self.stores.tune(&limits.tuning);
        self.bases.budget.set_limit(limits.memory_budget);
        self.cold_starts.lock().1 = limits.max_cold_starts;
        // The budget may have been lowered because the host is running out of memory.
        let budget = self.bases.budget.clone();
        self.runtime.spawn_blocking(move || budget.enforce());
    }

    fn caches(&self) -> CacheReport {
        let (budget, guests) = (&self.bases.budget, self.live_guests());
        let cold_starts = self.cold_starts.lock().0.count(&guests);
        let (memory, faults) = self.faults.read();
        CacheReport {
            memory,
            faults,
            memory_bytes: budget.used(),
            memory_budget_bytes: budget.limit(),
            evicted_bytes: budget.evicted(),
            cold_starts,
            chunks: self.stores.cache_stats(),
        }
    }

    /// Ends the leases of the bases that no running VM uses.
    fn release(&self) {
        let attaching = self.attaching.write();
        let guests = self.live_guests();
        let holds =
            self.bases.idle_holds(|base| guests.iter().any(|it| it.uses(Arc::as_ptr(base))));
        drop(attaching);
        self.runtime.block_on(join_all(holds.into_iter().map(Hold::release)));
    }

    fn live_guests(&self) -> Vec<Arc<Guest>> {
        self.guests.lock().values().filter(|guest| !guest.vm.process.has_ended()).cloned().collect()
    }

    /// Starts a thread that serves the VM's faults, unless the VM is being served already.
    fn attach(
        self: &Arc<Self>,
        vm: Attachment,
        counters: Counters,
        is_new: bool,
    ) -> Result<(), Error> {
        let (pid, store) = (vm.pid, self.runtime.block_on(self.stores.open(&vm.store))?);
        let _held = (self.runtime.enter(), self.attaching.read());
        let memory = vm.open().map_err(Error::system("reach the VM's memory"))?;
        let guest =
            Arc::new(Guest::new(vm, memory, store, &self.bases, counters, self.faults.clone())?);
        let mut guests = self.guests.lock();
        if guests.get(&pid).is_some_and(|served| !served.vm.process.has_ended()) {
            return Ok(());
        }
        if is_new {
            guest.prefetch(&self.plans, &self.runtime);
        }
        let (server, served) = (self.clone(), guest.clone());
        spawn(format!("vm-{pid}"), move || {
            served.serve(&server.runtime);
            server.guests.lock().retain(|_, guest| !Arc::ptr_eq(guest, &served));
        })?;
        guests.insert(pid, guest.clone());
        drop(guests);
        self.cold_starts.lock().0.note_vm(&guest);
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

//! Serves the faults of one VM.
//!
//! Each VM has a thread, which answers at once for pages that the base has. Each other fault gets a
//! task of its own. So no fault queues behind another's fetch, whether of this VM or a neighbour.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem};

use mvm_store::{ContentHash, PageNo, SetKey, Store, Trace};
use mvm_wire::FailureKind;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout_at};

use crate::base::Base;
use crate::bases::Bases;
use crate::masks::by_leaf;
use crate::meter::{FaultMeter, STALL_AFTER};
use crate::prefetch::{Log, Script, Scripts};
use crate::uffd::{Faults, Span};
use crate::window::{Reach, Window};
use crate::{Attachment, Counters, Error, Prefetch, VmStatus};

/// Damage that is found this many times running is in the store, and was not in transit.
const DAMAGE_ATTEMPTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// How long a fault shares the read of a working set before it makes its own.
const SHARED_READ: Duration = Duration::from_millis(50);
/// A replay takes a core, which the last steps of the restore need more.
const REPLAY_DELAY: Duration = Duration::from_micros(500);

pub(crate) struct Guest {
    pub vm: Attachment,
    store: Store,
    faults: Faults,
    /// One for each of the attachment's regions.
    pub windows: Vec<Window>,
    script: OnceLock<Arc<Script>>,
    is_replaying: AtomicBool,
    /// While it is recorded, or learned from.
    log: Mutex<Option<Arc<Log>>>,
    /// What the VM had cost before it came to this handler.
    earlier: Counters,
    fault_count: AtomicU64,
    /// Shared by all VMs.
    meter: Arc<FaultMeter>,
    waits: Mutex<HashMap<Place, Wait>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    region: usize,
    page: PageNo,
}

struct Wait {
    since: Instant,
    last_error: Option<String>,
}

impl Guest {
    pub fn new(
        vm: Attachment,
        (faults, spans): (Faults, Vec<Span>),
        store: Store,
        bases: &Bases,
        earlier: Counters,
        meter: Arc<FaultMeter>,
    ) -> Result<Self, Error> {
        let mut windows = Vec::new();
        for (region, span) in vm.regions.iter().zip(spans) {
            let file = region.base.clone().into_owned().map_err(Error::system("open a base"))?;
            let base = bases.of_clone(&store, &region.map, &file)?;
            let reader = base.reader(store.clone(), region.map.clone());
            windows.push(Window::new(span, base, reader, &region.covered));
        }
        let (script, is_replaying, log, fault_count, waits) = Default::default();
        Ok(Self {
            vm,
            store,
            faults,
            windows,
            script,
            is_replaying,
            log,
            earlier,
            fault_count,
            meter,
            waits,
        })
    }

    /// Does for a VM that is about to start what its `Prefetch` asks.
    pub fn prefetch(self: &Arc<Self>, scripts: &Scripts, runtime: &Handle) {
        let maps: Vec<ContentHash> = self.windows.iter().map(|it| it.base.content).collect();
        if self.vm.prefetch == Prefetch::Record {
            *self.log.lock() = Some(Arc::new(Log::new(maps, Trace::MAX_PAGES)));
            return;
        }
        let Some(snapshot) = self.vm.snapshot.filter(|_| self.vm.prefetch.is_on()) else { return };
        let sources = self.windows.iter().map(|it| (it.base.clone(), it.reader.clone())).collect();
        let key = SetKey::new(snapshot, self.vm.regions.iter().map(|region| &region.map));
        let Some(script) = scripts.open(key, sources, runtime) else { return };
        // A fork is past what a restore does first.
        if self.vm.regions.iter().all(|region| region.covered.is_empty()) {
            *self.log.lock() = script.enrol(maps);
        }
        self.is_replaying.store(true, Relaxed);
        let (guest, script) = (self.clone(), self.script.get_or_init(|| script).clone());
        runtime.spawn(async move {
            sleep(REPLAY_DELAY).await;
            let replayed = script.replay(&guest).await;
            guest.is_replaying.store(false, Relaxed);
            match (replayed, guest.log()) {
                (Ok(false), Some(log)) => script.learn(&log, &guest).await,
                (Err(error), _) => tracing::warn!("cannot map a working set: {error}"),
                _ => {}
            }
            *guest.log.lock() = None;
        });
    }

    pub fn uses(&self, base: *const Base) -> bool {
        self.windows.iter().any(|window| Arc::as_ptr(&window.base) == base)
    }

    /// Whether it is waiting for a page, or for its working set.
    pub fn is_waiting(&self) -> bool {
        self.is_replaying.load(Relaxed) || !self.waits.lock().is_empty()
    }

    pub fn log(&self) -> Option<Arc<Log>> {
        self.log.lock().clone()
    }

    /// Returns when the VM has ended.
    pub fn serve(self: &Arc<Self>, runtime: &Handle) {
        if let Err(cause) = self.read_faults(runtime) {
            self.vm.stop(FailureKind::Host, &format!("its page faults cannot be served: {cause}"));
        }
    }

    pub fn status(&self) -> VmStatus {
        let mut counters = Counters::from(self.store.traffic());
        counters.faults = self.fault_count.load(Relaxed);
        let waits = self.waits.lock();
        let longest = waits.iter().min_by_key(|(_, wait)| wait.since);
        counters.waited = longest.map_or(Duration::ZERO, |(_, wait)| wait.since.elapsed());
        let stall = longest.filter(|_| counters.waited > STALL_AFTER).map(|(&place, wait)| {
            format!("waiting for {}: {}", self.describe(place), wait.cause())
        });
        VmStatus { counters: self.earlier + counters, stall }
    }

    fn read_faults(self: &Arc<Self>, runtime: &Handle) -> io::Result<()> {
        // An earlier handler may have read faults and died before it answered them.
        self.windows.iter().try_for_each(|window| window.span.wake_all())?;
        let mut waited = self.earlier.waited;
        loop {
            let mut watched = [self.faults.as_fd(), self.vm.process.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut watched, PollTimeout::NONE) {
                Ok(_) if watched[1].any() == Some(true) => return Ok(()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            while let Some(address) = self.faults.next(self.windows.first().map(|it| &it.span))? {
                self.fault_count.fetch_add(1, Relaxed);
                let place = self.locate(address)?;
                let window = &self.windows[place.region];
                let since = Instant::now() - mem::take(&mut waited);
                if self.vm.prefetch.is_on() {
                    read_ahead(window, place.page, runtime);
                }
                if window.has(place.page) {
                    self.answer(place)?;
                    self.meter.note_hit(since.elapsed());
                } else if self.begin_wait(place, since) {
                    self.meter.note_miss();
                    runtime.spawn(self.clone().fetch_and_answer(place, since));
                }
            }
        }
    }

    fn answer(&self, Place { region, page }: Place) -> io::Result<()> {
        let near = if self.vm.prefetch == Prefetch::Record { Reach::Page } else { Reach::Near };
        let logged = self.log().zip(u8::try_from(region).ok());
        let reach = match logged {
            Some((log, map)) if log.note(map, self.windows[region].around(page, near)) => near,
            // Its neighbours may be due to get copies.
            _ if self.is_replaying.load(Relaxed) => Reach::Page,
            _ => Reach::Far,
        };
        self.windows[region].answer(page, reach)
    }

    fn locate(&self, address: usize) -> io::Result<Place> {
        let in_window = |(region, window): (usize, &Window)| {
            Some(Place { region, page: window.span.page_at(address)? })
        };
        let place = self.windows.iter().enumerate().find_map(in_window);
        place.ok_or_else(|| io::Error::other("a fault is out of range"))
    }

    fn describe(&self, Place { region, page }: Place) -> String {
        format!("{page} of its {}", self.vm.regions[region].name)
    }

    /// Says whether the page still needs a task. One that is under way wakes all who wait.
    fn begin_wait(&self, place: Place, since: Instant) -> bool {
        let mut waits = self.waits.lock();
        let is_new = !waits.contains_key(&place);
        waits.entry(place).or_insert(Wait { since, last_error: None });
        is_new
    }

    async fn fetch_and_answer(self: Arc<Self>, place: Place, since: Instant) {
        let fetched = match self.vm.fault_timeout {
            Some(limit) => timeout_at(since + limit, self.obtain(place)).await.map_err(|_| limit),
            None => Ok(self.obtain(place).await),
        };
        let wait = self.waits.lock().remove(&place);
        self.meter.note_fetch(since.elapsed(), !matches!(fetched, Ok(Ok(()))));
        let (kind, cause) = match fetched {
            Ok(Ok(())) => match self.answer(place) {
                Ok(()) => return,
                Err(cause) => (FailureKind::Host, cause.to_string()),
            },
            Ok(Err(error)) => (error.kind(), error.to_string()),
            Err(limit) => {
                let cause = wait.as_ref().map_or("", Wait::cause);
                (FailureKind::Store, format!("{cause}, for {} s", limit.as_secs_f32()))
            }
        };
        self.vm.stop(kind, &format!("cannot load {}: {cause}", self.describe(place)));
    }

    /// Races a fetch of its own against those that are under way.
    async fn obtain(&self, place: Place) -> Result<(), Error> {
        let window @ Window { base, .. } = &self.windows[place.region];
        let own = async {
            if self.script.get().is_some_and(|it| it.is_about_to_bring(base.content, place.page)) {
                sleep(SHARED_READ).await;
            }
            self.fetch(place).await
        };
        tokio::select! {
            biased;
            result = own => result,
            () = base.wait_until(|| window.has(place.page)) => Ok(()),
        }
    }

    /// Keeps trying while the store is merely out of reach.
    async fn fetch(&self, place: Place) -> Result<(), Error> {
        let window = &self.windows[place.region];
        let (mut damaged, mut delay) = (0, FIRST_RETRY);
        let reader = window.reader.through(self.store.urgent());
        while let Err(error) = window.load(&reader, place.page).await {
            damaged = match &error {
                Error::Store(error) if error.is_damage() => damaged + 1,
                _ => 0,
            };
            if damaged == DAMAGE_ATTEMPTS || self.vm.process.has_ended() {
                return Err(error);
            }
            if let Some(wait) = self.waits.lock().get_mut(&place) {
                wait.last_error = Some(error.to_string());
            }
            sleep(delay).await;
            delay = SLOWEST_RETRY.min(delay * 2);
        }
        Ok(())
    }
}

/// A failure is left for the fault that needs the page.
fn read_ahead(window: &Window, page: PageNo, runtime: &Handle) {
    for (leaf, wanted) in by_leaf(window.ahead.lock().on_fault(page)) {
        if window.base.lacks(leaf, wanted) {
            runtime.spawn(window.base.clone().load_some(window.reader.clone(), leaf, wanted));
        }
    }
}

impl Wait {
    fn cause(&self) -> &str {
        self.last_error.as_deref().unwrap_or("the store has not answered")
    }
}

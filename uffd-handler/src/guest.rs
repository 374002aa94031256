//! Serves the page faults of one VM.
//!
//! Each VM has a thread, which reads its faults and answers at once for pages that the base has.
//! Every other fault gets a task of its own, which fetches the page. So no fault queues behind
//! another's fetch, whether of this VM or of a neighbour.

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
use crate::mapping::{FaultAround, RegionMapping};
use crate::masks::by_leaf;
use crate::meter::{FaultMeter, STALL_AFTER};
use crate::prefetch::{PrefetchPlan, PrefetchPlans, TouchLog};
use crate::uffd::{Span, Userfaultfd};
use crate::{Attachment, Counters, Error, Prefetch, VmStatus};

/// How many fetches in a row must find damage before the VM is stopped. By then the damage is in
/// the store, and did not happen in transit.
const DAMAGE_ATTEMPTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// How long a fault waits for a working set read that will bring its page, before it starts its own
/// fetch.
const WORKING_SET_WAIT: Duration = Duration::from_millis(50);
/// The delay before a working set is mapped into a VM. Mapping takes a core, which the last steps
/// of the restore need more. A woken VM is still paused at that point, so a core is free.
const REPLAY_DELAY: Duration = Duration::from_micros(500);

/// One VM that the handler serves.
pub(crate) struct Guest {
    pub vm: Attachment,
    store: Store,
    faults: Userfaultfd,
    /// One mapping for each of the attachment's regions, in the same order.
    pub mappings: Vec<RegionMapping>,
    plan: OnceLock<Arc<PrefetchPlan>>,
    /// The handle that began to load the working set before this VM was attached. Its traffic counts
    /// as the VM's.
    prefetch_store: OnceLock<Store>,
    /// Whether the working set is being mapped into the VM.
    is_replaying: AtomicBool,
    /// The pages that the VM touches, while it is recorded or a working set is learned from it.
    log: Mutex<Option<Arc<TouchLog>>>,
    /// The VM's counters from before it was attached to this handler.
    earlier: Counters,
    fault_count: AtomicU64,
    /// The fault latencies of all VMs together.
    meter: Arc<FaultMeter>,
    /// The faults whose pages are being fetched.
    waits: Mutex<HashMap<RegionPage, PendingFault>>,
}

/// A page of one of the VM's regions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RegionPage {
    region: usize,
    page: PageNo,
}

/// A fault that waits for a fetch.
struct PendingFault {
    since: Instant,
    last_error: Option<String>,
}

impl Guest {
    pub fn new(
        vm: Attachment,
        (faults, spans): (Userfaultfd, Vec<Span>),
        store: Store,
        bases: &Bases,
        earlier: Counters,
        meter: Arc<FaultMeter>,
    ) -> Result<Self, Error> {
        let mut mappings = Vec::new();
        for (region, span) in vm.regions.iter().zip(spans) {
            let file = region.base.clone().into_owned().map_err(Error::system("open a base"))?;
            let base = bases.of_clone(&store, &region.map, &file)?;
            let reader = base.reader(store.clone(), region.map.clone());
            mappings.push(RegionMapping::new(span, base, reader, region));
        }
        let (plan, prefetch_store, is_replaying, log, fault_count, waits) = Default::default();
        Ok(Self {
            vm,
            store,
            faults,
            mappings,
            plan,
            prefetch_store,
            is_replaying,
            log,
            earlier,
            fault_count,
            meter,
            waits,
        })
    }

    /// Starts what the `Prefetch` setting of a new VM asks for: recording its touches, or mapping
    /// its working set in the background. If the snapshot has no working set, one may be learned
    /// from this VM.
    pub fn prefetch(self: &Arc<Self>, plans: &PrefetchPlans, runtime: &Handle) {
        let maps: Vec<ContentHash> = self.mappings.iter().map(|it| it.base.content).collect();
        if self.vm.prefetch == Prefetch::Record {
            *self.log.lock() = Some(Arc::new(TouchLog::new(maps, Trace::MAX_PAGES)));
            return;
        }
        let Some(snapshot) = self.vm.snapshot.filter(|_| self.vm.prefetch.is_on()) else { return };
        let sources = self.mappings.iter().map(|it| (it.base.clone(), it.reader.clone())).collect();
        let key = SetKey::new(snapshot, self.vm.regions.iter().map(|region| &region.map));
        let Some(plan) = plans.open(key, sources, runtime) else { return };
        if let Some(store) = plan.take_unclaimed_store() {
            self.prefetch_store.get_or_init(|| store);
        }
        // A fork or a woken clone has already done what a restored VM does first, so nothing is learned
        // from it.
        let is_woken = self.vm.regions.iter().any(|region| !region.changed_pages.is_empty());
        if !is_woken && self.vm.regions.iter().all(|region| region.covered.is_empty()) {
            *self.log.lock() = plan.start_learning(maps);
        }
        self.is_replaying.store(true, Relaxed);
        let (guest, plan) = (self.clone(), self.plan.get_or_init(|| plan).clone());
        runtime.spawn(async move {
            if !is_woken {
                sleep(REPLAY_DELAY).await;
            }
            let replayed = plan.replay(&guest).await;
            guest.is_replaying.store(false, Relaxed);
            match (replayed, guest.log()) {
                (Ok(false), Some(log)) => plan.learn(&log, &guest).await,
                (Err(error), _) => tracing::warn!("cannot map a working set: {error}"),
                _ => {}
            }
            *guest.log.lock() = None;
        });
    }

    pub fn uses(&self, base: *const Base) -> bool {
        self.mappings.iter().any(|mapping| Arc::as_ptr(&mapping.base) == base)
    }

    /// Whether the VM is waiting for a page, or its working set is still being mapped.
    pub fn is_waiting(&self) -> bool {
        self.is_replaying.load(Relaxed) || !self.waits.lock().is_empty()
    }

    pub fn log(&self) -> Option<Arc<TouchLog>> {
        self.log.lock().clone()
    }

    /// Answers the VM's faults on this thread, and returns when the VM has ended.
    pub fn serve(self: &Arc<Self>, runtime: &Handle) {
        if let Err(cause) = self.read_faults(runtime) {
            self.vm.stop(FailureKind::Host, &format!("its page faults cannot be served: {cause}"));
        }
    }

    /// The VM's counters, and what it waits for if it has stalled.
    pub fn status(&self) -> VmStatus {
        let add = |sum: Counters, store: &Store| sum + Counters::from(store.traffic());
        let mut counters =
            self.prefetch_store.get().into_iter().fold(self.store.traffic().into(), add);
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
        self.mappings.iter().try_for_each(|mapping| mapping.span.wake_all())?;
        let mut waited = self.earlier.waited;
        loop {
            let mut watched = [self.faults.as_fd(), self.vm.process.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut watched, PollTimeout::NONE) {
                Ok(_) if watched[1].any() == Some(true) => return Ok(()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            while let Some(address) = self.faults.next(self.mappings.first().map(|it| &it.span))? {
                self.fault_count.fetch_add(1, Relaxed);
                let place = self.locate(address)?;
                let mapping = &self.mappings[place.region];
                if mapping.is_covered(place.page) {
                    self.vm.regions[place.region].forward(place.page);
                    continue;
                }
                let since = Instant::now() - mem::take(&mut waited);
                if self.vm.prefetch.is_on() {
                    read_ahead(mapping, place.page, runtime);
                }
                if mapping.has(place.page) {
                    self.answer(place)?;
                    self.meter.note_hit(since.elapsed());
                } else if self.begin_wait(place, since) {
                    self.meter.note_miss();
                    runtime.spawn(self.clone().fetch_and_answer(place, since));
                }
            }
        }
    }

    /// Maps a page that the base has, with some of its neighbours, and wakes the thread that
    /// faulted.
    fn answer(&self, RegionPage { region, page }: RegionPage) -> io::Result<()> {
        let near = if self.vm.prefetch == Prefetch::Record {
            FaultAround::Page
        } else {
            FaultAround::Near
        };
        let logged = self.log().zip(u8::try_from(region).ok());
        let fault_around = match logged {
            Some((log, map)) if log.note(map, self.mappings[region].around(page, near)) => near,
            // The working set may be about to give the VM private copies of the neighbours.
            _ if self.is_replaying.load(Relaxed) => FaultAround::Page,
            _ => FaultAround::Far,
        };
        self.mappings[region].answer(page, fault_around)
    }

    fn locate(&self, address: usize) -> io::Result<RegionPage> {
        let in_mapping = |(region, mapping): (usize, &RegionMapping)| {
            Some(RegionPage { region, page: mapping.span.page_at(address)? })
        };
        let place = self.mappings.iter().enumerate().find_map(in_mapping);
        place.ok_or_else(|| io::Error::other("a fault is out of range"))
    }

    fn describe(&self, RegionPage { region, page }: RegionPage) -> String {
        format!("{page} of its {}", self.vm.regions[region].name)
    }

    /// Records that a fault waits for a page, and returns whether a task must be started to fetch
    /// it. If a task is under way already, that task wakes every thread that waits for the page.
    fn begin_wait(&self, place: RegionPage, since: Instant) -> bool {
        let mut waits = self.waits.lock();
        let is_new = !waits.contains_key(&place);
        waits.entry(place).or_insert(PendingFault { since, last_error: None });
        is_new
    }

    /// Fetches a page and maps it. Stops the VM if the page is damaged, or the fault timeout
    /// passes.
    async fn fetch_and_answer(self: Arc<Self>, place: RegionPage, since: Instant) {
        let fetched = match self.vm.fault_timeout {
            Some(limit) => {
                timeout_at(since + limit, self.wait_for_page(place)).await.map_err(|_| limit)
            }
            None => Ok(self.wait_for_page(place).await),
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
                let cause = wait.as_ref().map_or("", PendingFault::cause);
                (FailureKind::Store, format!("{cause}, for {} s", limit.as_secs_f32()))
            }
        };
        self.vm.stop(kind, &format!("cannot load {}: {cause}", self.describe(place)));
    }

    /// Waits until the base has the page. This races a fetch of its own against the loads that are
    /// already under way.
    async fn wait_for_page(&self, place: RegionPage) -> Result<(), Error> {
        let mapping @ RegionMapping { base, .. } = &self.mappings[place.region];
        let own = async {
            if self.plan.get().is_some_and(|it| it.is_about_to_load(base.content, place.page)) {
                sleep(WORKING_SET_WAIT).await;
            }
            self.fetch(place).await
        };
        tokio::select! {
            biased;
            result = own => result,
            () = base.wait_until(|| mapping.has(place.page)) => Ok(()),
        }
    }

    /// Fetches the page, and retries for as long as the store is merely out of reach. It gives up
    /// on repeated damage, or when the VM has ended.
    async fn fetch(&self, place: RegionPage) -> Result<(), Error> {
        let mapping = &self.mappings[place.region];
        let (mut damaged, mut delay) = (0, FIRST_RETRY);
        let reader = mapping.reader.through(self.store.urgent());
        while let Err(error) = mapping.load(&reader, place.page).await {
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

/// Starts to fetch the pages after a sequential fault. A failure is ignored, since the fault that
/// needs the page tries again.
fn read_ahead(mapping: &RegionMapping, page: PageNo, runtime: &Handle) {
    for (leaf, wanted) in by_leaf(mapping.read_ahead.lock().on_fault(page)) {
        if mapping.base.lacks(leaf, wanted) {
            runtime.spawn(mapping.base.clone().load_some(mapping.reader.clone(), leaf, wanted));
        }
    }
}

impl PendingFault {
    fn cause(&self) -> &str {
        self.last_error.as_deref().unwrap_or("the store has not answered")
    }
}

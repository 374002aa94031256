//! Preloaded VMMs: spares that already hold a snapshot which was restored again and again.
//!
//! Such a VMM has mapped the snapshot and loaded its vCPUs, and the page handler has mapped the
//! working set into it. A restore still finds and checks the snapshot with its caller's key, and
//! then only has to give the VMM its links and start it. No guest code runs before that.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use mvm_store::{MapRoot, SnapshotId, StoreConfig};
use mvm_uffd_handler::Prefetch;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Launcher;
use super::instance::InstanceSettings;
use super::load::{LoadedVmm, MachineTemplate};
use crate::error::Result;
use crate::settings::HostSettings;
use crate::vmm::{BURST_MEMORY, Demand, wait_for_idle_core};

/// For how many snapshots VMMs are preloaded.
const MAX_SNAPSHOTS: usize = 4;
/// How often the VMMs of snapshots that are no longer restored are ended.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The preloaded VMMs of a host.
#[derive(Default)]
pub struct Preloaded {
    /// The most recently used snapshot comes last.
    groups: Mutex<Vec<Group>>,
    used: Notify,
    /// Locked during a refill, so that `clear` can wait for the VMM that is being loaded.
    is_closed: tokio::sync::Mutex<bool>,
}

/// All that is fixed once a VMM is loaded. A start can use the VMM only if it asks for the same.
#[derive(Clone, PartialEq)]
struct Key {
    snapshot: SnapshotId,
    /// The store with the caller's credentials, and where the snapshot's pages lie in it.
    store: StoreConfig,
    maps: Vec<MapRoot>,
    prefetch: Prefetch,
    fault_timeout: Option<Duration>,
    /// The parent of the VMM's cgroup, or `None` for a VMM that is not confined.
    cgroup: Option<PathBuf>,
}

/// The preloaded VMMs of one snapshot.
struct Group {
    key: Key,
    /// Set by the second restore. A snapshot that is restored only once gets no VMM.
    template: Option<Arc<MachineTemplate>>,
    ready: Vec<LoadedVmm>,
    demand: Demand,
}

impl Key {
    /// Returns `None` for a boot or a fork, which no later start will repeat.
    fn new(template: &MachineTemplate, settings: &InstanceSettings) -> Option<Self> {
        let (source, host) = (&template.source, &settings.host);
        Some(Self {
            snapshot: source.snapshot_id().filter(|_| source.forked_from.is_none())?,
            store: source.store.clone()?,
            maps: source.layout.maps().into_iter().map(|(_, map)| map).collect(),
            prefetch: source.prefetch,
            fault_timeout: settings.fault_timeout,
            cgroup: host.confine.then(|| host.cgroup.clone()),
        })
    }
}

impl Preloaded {
    /// Returns a VMM that has loaded `template`, if there is one, and notes the demand for more.
    pub(super) fn take(
        &self,
        template: &MachineTemplate,
        settings: &InstanceSettings,
    ) -> Option<LoadedVmm> {
        let (key, now) = (Key::new(template, settings)?, Instant::now());
        let mut groups = self.groups.lock();
        let known = groups.extract_if(.., |group| group.key == key).next();
        let is_repeated = known.is_some();
        let mut group = known.unwrap_or_else(|| Group {
            key,
            template: None,
            ready: Vec::new(),
            demand: Demand::new(now),
        });
        if is_repeated && group.template.is_none() {
            group.template = Some(Arc::new(template.clone_unread()));
        }
        group.demand.note_start(now);
        group.ready.retain(|loaded| loaded.vmm.process.exit().is_none());
        let loaded = group.ready.pop();
        groups.push(group);
        self.used.notify_one();
        loaded
    }

    /// Ends all preloaded VMMs, and returns once their processes are gone. They then keep no
    /// snapshot from being collected.
    pub async fn clear(&self) {
        let _no_refill = self.is_closed.lock().await;
        let all: Vec<LoadedVmm> = self.groups.lock().drain(..).flat_map(|it| it.ready).collect();
        join_all(all.iter().map(|loaded| loaded.vmm.process.kill("it was not needed"))).await;
    }

    /// Like `clear`, and loads no more.
    pub async fn close(&self) {
        *self.is_closed.lock().await = true;
        self.clear().await;
    }

    /// Drops the VMMs that are no longer wanted, and returns the snapshots that have too few.
    fn missing(&self, most: usize) -> Vec<(Key, Arc<MachineTemplate>)> {
        let (mut groups, now) = (self.groups.lock(), Instant::now());
        let surplus = groups.len().saturating_sub(MAX_SNAPSHOTS);
        groups.drain(..surplus);
        groups.retain(|group| now - group.demand.last_used < BURST_MEMORY);
        let mut missing = Vec::new();
        for Group { key, template, ready, demand } in groups.iter_mut().rev() {
            let wanted = demand.peak(now).max(1).min(most);
            ready.truncate(wanted);
            let one_more = template.clone().map(|template| (key.clone(), template));
            missing.extend((ready.len()..wanted).filter_map(|_| one_more.clone()));
        }
        missing
    }
}

impl Launcher {
    /// Preloads VMMs whenever a snapshot has been restored again. It never returns.
    pub async fn maintain_preloaded(&self) {
        tokio::join!(self.refill_preloaded(), self.end_preloaded_in_a_shortage());
    }

    /// Their copies of the working set take memory that running VMs need.
    async fn end_preloaded_in_a_shortage(&self) {
        loop {
            self.ledger.wait_for_shortage().await;
            self.preloaded.clear().await;
            sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn refill_preloaded(&self) {
        let preloaded = &self.preloaded;
        loop {
            let is_used = timeout(SWEEP_INTERVAL, preloaded.used.notified()).await.is_ok();
            wait_for_idle_core().await;
            let Ok(host) = self.settings.load() else { continue };
            let is_closed = preloaded.is_closed.lock().await;
            let has_room = self.ledger.check(0, u64::MAX).is_ok() && !*is_closed;
            let missing = preloaded.missing(if has_room { host.spare_vmms as usize } else { 0 });
            for (key, template) in missing.into_iter().filter(|_| is_used) {
                // The next start meets the same failure, and reports it.
                let Ok(Some(loaded)) = self.preload(&key, &template, &host).await else { continue };
                if let Some(group) = preloaded.groups.lock().iter_mut().find(|it| it.key == key) {
                    group.ready.push(loaded);
                }
            }
        }
    }

    /// Returns `None` while the handler has no working set for the snapshot. It learns one from a
    /// clone that runs, and a VMM that only waits would teach it nothing.
    async fn preload(
        &self,
        key: &Key,
        template: &MachineTemplate,
        host: &HostSettings,
    ) -> Result<Option<LoadedVmm>> {
        if key.prefetch.is_on() && !self.pager.has_working_set(key.snapshot).await? {
            return Ok(None);
        }
        let shape = template.shape(key.cgroup.is_some());
        let vmm = self.spares.spawn(&shape, key.cgroup.as_ref().unwrap_or(&host.cgroup)).await?;
        self.ledger.add_preloaded(vmm.process.process(), vmm.process.pid());
        let mut loaded = LoadedVmm::new(vmm, template, key.fault_timeout, &self.registry).await?;
        loaded.attach(&self.pager, template, key.fault_timeout).await?;
        Ok(Some(loaded))
    }
}

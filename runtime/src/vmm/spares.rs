//! Spare VMMs: processes that are started ahead of time, so that a restore does not wait for one.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::future::join_all;
use mvm_vmm::MachineShape;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{BURST_MEMORY, Demand, NewVmm, random_name, wait_for_idle_core};
use crate::cgroup::{Cgroup, check_cgroups};
use crate::error::Result;
use crate::settings::SettingsSource;

/// By how many times a burst can raise the number of spares above the setting.
const MAX_GROWTH: usize = 8;
/// For how many machine shapes spares are kept.
const MAX_SHAPES: usize = 4;
/// How long spares are kept after the last use of their shape.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// The source of all VMM processes. It keeps a few ready for each machine shape in use, and more
/// after a burst.
pub struct Spares {
    /// The path of `mvm-vmm`.
    program: PathBuf,
    /// Where a VMM's folder lies until it belongs to a VM.
    folder: PathBuf,
    settings: SettingsSource,
    /// The most recently used shape comes last.
    groups: Mutex<Vec<Group>>,
    used: Notify,
    /// Locked during a refill, so that `close` can wait for the VMM that is being made.
    is_closed: tokio::sync::Mutex<bool>,
}

/// The spares of one shape.
struct Group {
    shape: MachineShape,
    ready: Vec<NewVmm>,
    demand: Demand,
}

impl Spares {
    pub fn new(program: PathBuf, folder: PathBuf, settings: SettingsSource) -> Self {
        let (groups, used, is_closed) = Default::default();
        Self { program, folder, settings, groups, used, is_closed }
    }

    /// Returns a spare of this shape, or else spawns a VMM.
    pub(crate) async fn obtain(&self, shape: &MachineShape, cgroups: &Path) -> Result<NewVmm> {
        match self.use_shape(shape, Vec::pop) {
            Some(spare) => Ok(spare),
            None => self.spawn(shape, cgroups).await,
        }
    }

    /// Has spares made for a shape that is likely to be asked for.
    pub(crate) fn expect(&self, shape: &MachineShape) {
        self.use_shape(shape, |_| ());
    }

    /// Refills the spares whenever some have been used. It never returns.
    pub async fn maintain(&self) {
        loop {
            let _ = timeout(BURST_MEMORY, self.used.notified()).await;
            wait_for_idle_core().await;
            let Ok(settings) = self.settings.load() else { continue };
            sweep_cgroups(settings.cgroup.clone()).await;
            loop {
                let is_closed = self.is_closed.lock().await;
                let missing = self.next_missing(settings.spare_vmms as usize);
                let Some(shape) = missing.filter(|_| !*is_closed) else { break };
                // The next start meets the same failure, and reports it.
                let Ok(vmm) = self.spawn(&shape, &settings.cgroup).await else { break };
                // Such a spare would fail a restore even after the user has been given access.
                if !vmm.has_userfaultfd {
                    break;
                }
                if let Some(group) = self.groups.lock().iter_mut().find(|it| it.shape == shape) {
                    group.ready.push(vmm);
                }
            }
        }
    }

    /// Ends all spares, and makes no more. It returns once their processes are gone.
    pub async fn close(&self) {
        *self.is_closed.lock().await = true;
        let spares: Vec<NewVmm> = self.groups.lock().drain(..).flat_map(|it| it.ready).collect();
        join_all(spares.iter().map(|spare| spare.process.kill("it was not needed"))).await;
        if let Ok(settings) = self.settings.load() {
            sweep_cgroups(settings.cgroup).await;
        }
    }

    /// Spawns a VMM, and leaves the spares alone.
    pub(crate) async fn spawn(&self, shape: &MachineShape, cgroups: &Path) -> Result<NewVmm> {
        let name = random_name("spare", 16)?;
        let folder = self.folder.join(name.as_str());
        NewVmm::spawn(&self.program, (name, folder), shape, cgroups).await
    }

    /// Marks a shape as used, and runs `with_spares` on its live spares.
    fn use_shape<T>(
        &self,
        shape: &MachineShape,
        with_spares: impl FnOnce(&mut Vec<NewVmm>) -> T,
    ) -> T {
        let mut groups = self.groups.lock();
        let known = groups.extract_if(.., |group| group.shape == *shape).next();
        let now = Instant::now();
        let new = || Group { shape: shape.clone(), ready: Vec::new(), demand: Demand::new(now) };
        let mut group = known.unwrap_or_else(new);
        group.demand.note_start(now);
        group.ready.retain(|spare| spare.process.exit().is_none());
        let result = with_spares(&mut group.ready);
        groups.push(group);
        self.used.notify_one();
        result
    }

    /// Drops the spares that are no longer wanted, and returns a shape that has too few.
    fn next_missing(&self, least: usize) -> Option<MachineShape> {
        let mut groups = self.groups.lock();
        let surplus = groups.len().saturating_sub(MAX_SHAPES);
        groups.drain(..surplus);
        groups.retain(|group| group.demand.last_used.elapsed() < IDLE_LIMIT);
        let now = Instant::now();
        let wanted = |group: &Group| group.demand.peak(now).clamp(least, MAX_GROWTH * least);
        groups.iter_mut().for_each(|group| group.ready.truncate(wanted(group)));
        groups
            .iter()
            .rfind(|group| group.ready.len() < wanted(group))
            .map(|group| group.shape.clone())
    }
}

async fn sweep_cgroups(parent: PathBuf) {
    let _ = spawn_blocking(move || check_cgroups(&parent).map(|()| Cgroup::sweep(&parent))).await;
}

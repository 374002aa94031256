//! VMM processes that have built their KVM shells, and wait to be told what to run.

use std::time::{Duration, Instant};

use futures::future::join_all;
use mvm_vmm::Shell;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::new_vmm::NewVmm;
use crate::Config;
use crate::cgroup::{Cgroup, check_cgroups};
use crate::host::Host;

/// A refill waits this long, to leave the cores to the first reply of the VM that has just started.
const REFILL_DELAY: Duration = Duration::from_millis(200);
/// Spares are kept for so many kinds of machine, and for this long after the last use of one.
const MAX_KINDS: usize = 4;
const IDLE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Spares {
    /// The one that was used last comes last.
    kinds: Mutex<Vec<Kind>>,
    used: Notify,
    /// Locked during a refill. It says whether there are to be no more.
    is_closed: tokio::sync::Mutex<bool>,
}

struct Kind {
    shell: Shell,
    ready: Vec<NewVmm>,
    last_used: Instant,
}

impl Spares {
    /// Has spares of this kind made, and returns one if there is one already.
    pub(super) fn request(&self, shell: &Shell, wanted: bool) -> Option<NewVmm> {
        let mut kinds = self.kinds.lock();
        let known = kinds.extract_if(.., |kind| kind.shell == *shell).next();
        let mut ready = known.map(|kind| kind.ready).unwrap_or_default();
        ready.retain(|vmm| !vmm.process.process().has_ended());
        let spare = ready.pop_if(|_| wanted);
        kinds.push(Kind { shell: shell.clone(), ready, last_used: Instant::now() });
        self.used.notify_one();
        spare
    }

    /// For a kind of machine that is likely to be asked for.
    pub fn expect(&self, shell: &Shell) {
        self.request(shell, false);
    }

    /// Keeps the spares at their number, until `close`.
    pub async fn maintain(&self, host: &Host) {
        loop {
            let _ = timeout(IDLE_LIMIT / 4, self.used.notified()).await;
            sleep(REFILL_DELAY).await;
            let wanted = Config::load(&host.home).map_or(0, |config| config.spare_vmms as usize);
            sweep_cgroups(host).await;
            loop {
                let is_closed = self.is_closed.lock().await;
                let Some(shell) = self.next_wanted(wanted).filter(|_| !*is_closed) else { break };
                // Whoever needs one next meets the same failure, and reports it.
                let Ok(vmm) = NewVmm::spawn(host, &shell).await else { break };
                // It would fail a restore even after the user has been given access.
                if !vmm.has_userfaultfd {
                    break;
                }
                if let Some(kind) = self.kinds.lock().iter_mut().find(|kind| kind.shell == shell) {
                    kind.ready.push(vmm);
                }
            }
        }
    }

    /// Returns once they are gone.
    pub async fn close(&self, host: &Host) {
        *self.is_closed.lock().await = true;
        let spares: Vec<NewVmm> = self.kinds.lock().drain(..).flat_map(|kind| kind.ready).collect();
        join_all(spares.iter().map(|vmm| vmm.process.kill())).await;
        spares.iter().for_each(|vmm| drop(vmm.process.process().reap()));
        sweep_cgroups(host).await;
    }

    fn next_wanted(&self, wanted: usize) -> Option<Shell> {
        let mut kinds = self.kinds.lock();
        let surplus = kinds.len().saturating_sub(MAX_KINDS);
        kinds.drain(..surplus);
        kinds.retain(|kind| kind.last_used.elapsed() < IDLE_LIMIT);
        kinds.iter_mut().for_each(|kind| kind.ready.truncate(wanted));
        kinds.iter().rfind(|kind| kind.ready.len() < wanted).map(|kind| kind.shell.clone())
    }
}

async fn sweep_cgroups(host: &Host) {
    if let Ok(Config { cgroup, .. }) = Config::load(&host.home) {
        let _ =
            spawn_blocking(move || check_cgroups(&cgroup).map(|()| Cgroup::sweep(&cgroup))).await;
    }
}

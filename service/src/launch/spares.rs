//! VMM processes that have built their KVM shells, and wait to be told what to run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use mvm_vmm::{Protection, Readiness, Setup, Shell};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Config;
use crate::cgroup::{Cgroup, check_cgroups};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::vm::{Confinement, Reservation, VmDir, Watched, readable};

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
    fn request(&self, shell: &Shell, wanted: bool) -> Option<NewVmm> {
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

/// A VMM that runs no machine yet. Dropping it ends the process, unless that is to be kept.
pub(super) struct NewVmm {
    pub process: Arc<Watched>,
    pub keep: bool,
    pub confinement: Confinement,
    has_userfaultfd: bool,
    setup: Setup,
    dir: VmDir,
    /// Where its folder is until it has a VM's name.
    backstage: Option<Reservation>,
}

impl Drop for NewVmm {
    fn drop(&mut self) {
        if !self.keep {
            let process = self.process.clone();
            // A service that is leaving may never run the task.
            let _ = process.process().kill();
            tokio::spawn(async move {
                process.kill().await;
                process.process().reap();
            });
        }
    }
}

impl NewVmm {
    /// A spare, or else a new one. Its folder becomes `dir`.
    pub async fn obtain(host: &Host, shell: &Shell, dir: &VmDir) -> Result<Self> {
        let mut vmm = match host.spares.request(shell, true) {
            Some(spare) => spare,
            None => Self::spawn(host, shell).await?,
        };
        vmm.dir.move_to(dir)?;
        vmm.dir = dir.clone();
        vmm.backstage.take().into_iter().for_each(Reservation::release);
        Ok(vmm)
    }

    pub fn send(&self, send: impl FnOnce(&Setup) -> Result<(), mvm_wire::Error>) -> Result<()> {
        send(&self.setup).map_err(|error| Error::Launch(error.to_string()))
    }

    pub async fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        readable(&self.setup).await.map_err(Error::system("wait for a VMM"))?;
        match self.setup.answer() {
            Ok(value) => Ok(value),
            Err(mvm_wire::Error::Closed) => {
                self.process.ended().await;
                Err(Error::Launch(self.dir.exit_record(self.process.process().reap()).reason))
            }
            Err(other) => Err(Error::Launch(other.to_string())),
        }
    }

    async fn spawn(host: &Host, shell: &Shell) -> Result<Self> {
        let (backstage, program) = (host.backstage.reserve_like("spare")?, host.program("mvm-vmm"));
        let (dir, own_dir) = (backstage.dir.clone(), backstage.dir.clone());
        let spawn = move || {
            let (files, log) = own_dir.create()?;
            Ok::<_, Error>((
                Setup::spawn(&program, log).map_err(Error::file("start", &program))?,
                files,
            ))
        };
        let ((setup, pid, process), files) = spawn_blocking(spawn).await??;
        let (process, confinement) =
            (Arc::new(Watched::new(pid, process)?), Confinement::default());
        let mut vmm = Self {
            process,
            keep: false,
            confinement,
            has_userfaultfd: false,
            setup,
            dir,
            backstage: Some(backstage),
        };
        let (parent, config) = (Config::load(&host.home)?.cgroup, shell.config);
        if shell.is_confined && check_cgroups(&parent).is_ok() {
            let enclose = move || {
                Cgroup::enclose(&parent, pid, config)
                    .map_err(Error::file("make a cgroup in", &parent))
            };
            match spawn_blocking(enclose).await? {
                Ok(cgroup) => vmm.confinement.cgroup = Some(cgroup),
                Err(error) => tracing::warn!("a VMM runs without limits: {error}"),
            }
        }
        vmm.send(|setup| setup.prepare(shell, &files))?;
        let Readiness { mut protections, has_userfaultfd } = vmm.answer().await?;
        vmm.has_userfaultfd = has_userfaultfd;
        protections.extend(vmm.confinement.cgroup.as_ref().map(|_| Protection::Cgroup));
        vmm.confinement.protections = protections;
        Ok(vmm)
    }
}

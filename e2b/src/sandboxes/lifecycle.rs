//! Pauses, resumes and kills sandboxes, on request and at their timeouts.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use mvm_client::api::{KillVm, StartVm, UpdateVm};
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};
use tokio::time::sleep;

use super::{Keep, Record, Sandbox, Sandboxes, State};
use crate::error::{Error, Result, if_found};
use crate::guest::Envd;
use crate::network::Egress;

/// The daemon removes a VM this long after its sandbox's timeout, in case no gateway is running.
const TTL_GRACE: Duration = Duration::from_secs(600);
/// The delay before a pause or a kill that has failed at a timeout is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(10);

impl Record {
    /// The VM's time to live, for a sandbox that has `timeout` left. One that is to be paused has none.
    pub(super) fn ttl_ms(&self, timeout: Duration) -> Option<u64> {
        let ttl = (timeout + TTL_GRACE).as_millis().try_into().ok();
        ttl.filter(|_| self.pause_on_timeout.is_none())
    }
}

impl Sandboxes {
    pub async fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        // This also ends a change that is under way.
        if_found(self.vms.client.stop_vm(&sandbox.id()).await)?;
        let _change = sandbox.change.write().await;
        self.forget(sandbox)
    }

    /// Returns false if the sandbox was paused already.
    pub async fn pause(&self, sandbox: &Sandbox, keep: Keep) -> Result<bool> {
        let _change = self.lock(sandbox).await?;
        let is_running = sandbox.state() == State::Running;
        if is_running {
            self.pause_locked(sandbox, keep).await?;
        }
        Ok(is_running)
    }

    /// Finishes a pause that an earlier gateway or a power cut has begun.
    pub(super) async fn finish_pause(&self, sandbox: &Sandbox, keep: Keep) {
        let _change = sandbox.change.write().await;
        let _ = self.pause_locked(sandbox, keep).await.map_err(Error::report);
    }

    /// Resumes a sandbox if it is paused, and gives it at least `timeout`. Returns whether it was paused.
    pub async fn connect(&self, sandbox: &Sandbox, timeout: Duration) -> Result<bool> {
        let _change = self.lock(sandbox).await?;
        let (record, client) = (sandbox.record().clone(), &self.vms.client);
        let Some(vm) = if_found(client.get_vm(&record.id).await)? else {
            return self.forget(sandbox).and(Err(sandbox.not_found()));
        };
        let has_ended = vm.state.has_ended();
        let was_paused = record.state != State::Running || has_ended;
        if was_paused {
            // This wakes a VM that sleeps, and boots one that has ended.
            client.start_vm(&record.id, &StartVm::default()).await?;
        }
        let envd = Envd { vms: &self.vms, vm: &record.id, token: &record.guest_token };
        if has_ended || record.state == State::Paused(Keep::Files) {
            if let Err(error) = envd.start_up(&record.setup, &[], &|_| {}).await {
                // The VM must not run on with no timeout.
                let _ = client.kill_vm(&record.id, &KillVm::default()).await;
                return Err(error);
            }
        } else if !was_paused && !envd.answers().await {
            self.vms.start_envd(&record.id, &[]).await?;
        }
        if was_paused || SystemTime::now() + timeout > record.ends {
            self.run_for(sandbox, timeout).await?;
        }
        Ok(was_paused)
    }

    /// Makes a sandbox end `timeout` from now, which may be earlier than before.
    pub async fn set_timeout(&self, sandbox: &Sandbox, timeout: Duration) -> Result<()> {
        let _change = self.lock(sandbox).await?;
        check_running(sandbox)?;
        self.run_for(sandbox, timeout).await
    }

    pub async fn set_egress(&self, sandbox: &Sandbox, egress: Egress) -> Result<()> {
        let _change = self.lock(sandbox).await?;
        let update =
            UpdateVm { outbound: Some(egress.to_update(&self.vms.allow)?), ..UpdateVm::default() };
        self.vms.client.update_vm(&sandbox.id(), &update).await?;
        self.edit(sandbox, |record| record.egress = egress).await
    }

    /// Keeps a sandbox that runs from being paused while the result lives.
    pub(super) async fn keep_running<'a>(
        &self,
        sandbox: &'a Sandbox,
    ) -> Result<RwLockReadGuard<'a, ()>> {
        let guard = sandbox.change.read().await;
        check_running(sandbox).map(|()| guard)
    }

    /// Spawns the task that acts on a sandbox's timeouts, until it is killed.
    pub(super) fn watch_timeout(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let (sandboxes, sandbox, mut changes) =
            (self.clone(), sandbox.clone(), sandbox.record.subscribe());
        tokio::spawn(async move {
            while sandbox.state() != State::Killed {
                let left =
                    sandbox.record().ends.duration_since(SystemTime::now()).unwrap_or_default();
                tokio::select! {
                    _ = changes.changed() => {}
                    () = sleep(left), if sandbox.state() == State::Running => {
                        if let Err(error) = Box::pin(sandboxes.expire(&sandbox)).await {
                            tracing::error!(sandbox = %sandbox.id(), "at its timeout: {}", error.into_detail());
                            sleep(RETRY_DELAY).await;
                        }
                    }
                }
            }
        });
    }

    async fn expire(&self, sandbox: &Sandbox) -> Result<()> {
        let _change = sandbox.change.write().await;
        let Record { state, ends, pause_on_timeout, .. } = *sandbox.record();
        match pause_on_timeout {
            _ if state != State::Running || ends > SystemTime::now() => Ok(()),
            Some(keep) => self.pause_locked(sandbox, keep).await,
            None => if_found(self.vms.client.stop_vm(&sandbox.id()).await)
                .and_then(|_| self.forget(sandbox)),
        }
    }

    async fn lock<'a>(&self, sandbox: &'a Sandbox) -> Result<RwLockWriteGuard<'a, ()>> {
        let guard = sandbox.change.write().await;
        if sandbox.is_visible() { Ok(guard) } else { Err(sandbox.not_found()) }
    }

    /// If the pause fails, the sandbox goes on running.
    async fn pause_locked(&self, sandbox: &Sandbox, keep: Keep) -> Result<()> {
        let (id, client) = (sandbox.id(), &self.vms.client);
        let update = UpdateVm { ttl_ms: Some(None), ..UpdateVm::default() };
        let Some(vm) = if_found(client.update_vm(&id, &update).await)? else {
            return self.forget(sandbox).and(Err(sandbox.not_found()));
        };
        let has_ended = vm.state.has_ended();
        self.edit(sandbox, |record| {
            record.state = State::Paused(if has_ended { Keep::Files } else { keep })
        })
        .await?;
        sandbox.idle.lock().clear();
        let paused = match keep {
            _ if has_ended => return Ok(()),
            Keep::Memory => client.sleep_vm(&id).await,
            Keep::Files => client.kill_vm(&id, &KillVm::default()).await,
        };
        if paused.is_err() {
            self.edit(sandbox, |record| record.state = State::Running).await?;
            let left = sandbox.record().ends.duration_since(SystemTime::now()).unwrap_or_default();
            let ttl_ms = Some(sandbox.record().ttl_ms(left));
            let _ = client.update_vm(&id, &UpdateVm { ttl_ms, ..update }).await;
        }
        Ok(paused.map(drop)?)
    }

    async fn run_for(&self, sandbox: &Sandbox, timeout: Duration) -> Result<()> {
        // The record comes first, since a VM with a time to live must not pass for paused.
        self.edit(sandbox, |it| {
            (it.state, it.timeout, it.ends) = (State::Running, timeout, SystemTime::now() + timeout)
        })
        .await?;
        let update =
            UpdateVm { ttl_ms: Some(sandbox.record().ttl_ms(timeout)), ..UpdateVm::default() };
        Ok(self.vms.client.update_vm(&sandbox.id(), &update).await.map(drop)?)
    }
}

fn check_running(sandbox: &Sandbox) -> Result<()> {
    match sandbox.state() {
        State::Running => Ok(()),
        State::Paused(_) => {
            Err(Error::new(StatusCode::CONFLICT, "the sandbox is paused; connect to it first"))
        }
        State::Starting | State::Killed => Err(sandbox.not_found()),
    }
}

//! Gets a guest ready to be copied, and lets it go on afterwards.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mvm_agent::protocol::Request;
use mvm_vmm::{Activity, Capture, CaptureOrder, Captured};
use mvm_wire::{Channel, Error as WireError};
use tokio::time::timeout;

use super::Vm;
use super::agent::Link;
use crate::error::{Error, Result};

/// How much longer than its hook the agent may take over a step.
const MARGIN: Duration = Duration::from_secs(60);

/// A guest whose hook has run, whose processes are frozen and whose metadata is wiped. Dropping this
/// undoes all three.
pub(crate) struct Seal<'a> {
    vm: &'a Vm,
    /// `None` for a guest without an agent.
    link: Option<Link>,
}

impl Vm {
    /// The guest must be running.
    pub async fn seal(&self) -> Result<Seal<'_>> {
        if self.is_booting.load(Ordering::Relaxed) {
            return Err(Error::Booting(self.name.clone()));
        }
        let link = if self.has_agent() { Some(self.link(&Request::Seal).await?) } else { None };
        let seal = Seal { vm: self, link };
        seal.step(Channel::answer).await.map(|()| seal)
    }

    /// Like `seal`, but first has the VMM do what it can of a capture while the processes still run.
    pub async fn seal_for_snapshot(&self) -> Result<Seal<'_>> {
        if self.has_agent() {
            // The capture does the same work if this fails, as it does in a VMM of the first release.
            let _ = self.call("capture", |vmm| vmm.prepare_capture()).await;
        }
        self.seal().await
    }

    pub async fn pause(&self) -> Result<()> {
        let _turn = self.pausing.lock().await;
        self.set_paused_for_memory(false);
        self.call("pause", |vmm| vmm.pause()).await
    }

    pub async fn resume(&self) -> Result<()> {
        let _turn = self.pausing.lock().await;
        self.set_paused_for_memory(false);
        self.call("resume", |vmm| vmm.resume()).await
    }

    /// Lets a paused guest run during `work` if it has an agent, which could not do its part else.
    pub async fn awake<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.has_agent() {
            return work.await;
        }
        let _turn = self.pausing.lock().await;
        if self.call("reach", |vmm| vmm.status()).await?.activity != Activity::Paused {
            return work.await;
        }
        self.call("resume", |vmm| vmm.resume()).await?;
        let result = work.await;
        if let Err(error) = self.call("pause", |vmm| vmm.pause()).await {
            tracing::warn!("{error}");
        }
        result
    }
}

impl Seal<'_> {
    /// Takes a snapshot's capture. Under an agent, the whole call counts as the pause, since the guest's
    /// processes are frozen throughout.
    pub async fn capture(&self, order: CaptureOrder) -> Result<(Captured, Capture)> {
        let began = Instant::now();
        let (mut captured, capture) = self.vm.call("capture", |vmm| vmm.capture(order)).await?;
        if self.link.is_some() {
            captured.pause = began.elapsed();
        }
        Ok((captured, capture))
    }

    /// Like dropping it, but waits for the guest's hook, and reports its failure.
    pub async fn undo(&self) -> Result<()> {
        self.step(|channel| channel.call(&())).await
    }

    async fn step(&self, talk: fn(&Channel) -> Result<(), WireError>) -> Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        let limit = 2 * self.vm.record.lock().hook_timeout + MARGIN;
        self.vm
            .heard(timeout(limit, link.talk(talk)).await.unwrap_or(Err(WireError::TimedOut)))
            .await
    }
}

//! Prepares a guest for a snapshot or a fork, and lets it go on afterwards.

use std::time::Duration;

use mvm_agent::protocol::Request;
use mvm_wire::{Channel, Error as WireError};
use tokio::time::timeout;

use super::Agent;
use super::agent::AgentConnection;
use crate::error::Result;
use crate::record::Record;
use crate::vmm::VmmProcess;

/// How much longer than its hooks the agent may take to quiesce or resume the guest.
const MARGIN: Duration = Duration::from_secs(60);

/// A guest whose `pre-snapshot` hook has run, whose processes are frozen and whose metadata is wiped.
/// Dropping the guard undoes all three. For a guest without an agent, it does nothing.
pub(crate) struct QuiesceGuard {
    connection: Option<(Agent, AgentConnection)>,
    timeout: Duration,
}

impl QuiesceGuard {
    /// Quiesces the guest, which must be running.
    pub async fn new(vmm: &VmmProcess, record: &Record) -> Result<Self> {
        let mut guard = Self { connection: None, timeout: 2 * record.hook_timeout + MARGIN };
        if record.source.layout.has_agent {
            let agent = Agent::new(vmm.clone());
            let connection = agent.connect(&Request::Quiesce).await?;
            guard.connection = Some((agent, connection));
        }
        guard.step(Channel::answer).await.map(|()| guard)
    }

    /// Undoes the quiescing as a drop would, but waits for the guest's hook, and reports its failure.
    pub async fn resume_guest(&self) -> Result<()> {
        self.step(|channel| channel.call(&())).await
    }

    async fn step(&self, exchange: fn(&Channel) -> Result<(), WireError>) -> Result<()> {
        let Some((agent, connection)) = &self.connection else { return Ok(()) };
        match timeout(self.timeout, connection.run(exchange)).await {
            Ok(result) => result,
            Err(_) => Err(agent.explain(WireError::TimedOut).await),
        }
    }
}

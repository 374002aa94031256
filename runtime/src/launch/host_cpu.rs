//! The CPU that this host's KVM can give a guest.

use mvm_snapshotter::HostCpu;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::error::Result;

/// Asks KVM for the host's CPU once, and remembers the answer.
#[derive(Default)]
pub struct HostCpuProbe(OnceCell<HostCpu>);

impl HostCpuProbe {
    /// A failure is not remembered, so granting access to KVM needs no restart.
    pub async fn get(&self) -> Result<&HostCpu> {
        self.0.get_or_try_init(async || Ok(spawn_blocking(HostCpu::probe).await??)).await
    }
}

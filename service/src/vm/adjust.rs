//! Changes what can be changed of a VM that runs.

use std::sync::Arc;
use std::time::SystemTime;

use mvm_vmm::{MachineConfig, PAGE_SIZE};

use super::Vm;
use crate::error::{Error, Result};
use crate::types::{self, Limits, UpdateVm};

impl Vm {
    /// A request that is refused changes nothing.
    pub async fn adjust(self: &Arc<Self>, request: UpdateVm) -> Result<()> {
        if request == UpdateVm::default() {
            return Err(Error::Invalid("give ttl_ms, limits or balloon_bytes".to_owned()));
        }
        let (layout, _alone) = (self.record().descent.layout, self.adjusting.lock().await);
        let ttl = request.ttl_ms.map(|millis| types::duration("ttl_ms", millis)).transpose()?;
        let (disks, limits) = (layout.disks.len(), request.limits.check(layout.disks.len())?);
        let pages = request.balloon_bytes.map(|it| balloon_pages(it, layout.config)).transpose()?;
        if pages.is_some() || limits != Limits::default() {
            let old = self.call("reach", |vmm| vmm.status()).await?;
            if pages.is_some() && old.balloon.is_none() {
                return Err(Error::Invalid(format!("the VM {} has no balloon", self.name)));
            }
            self.call("update", move |vmm| {
                pages.into_iter().try_for_each(|pages| vmm.set_balloon(pages))?;
                vmm.set_limits(limits.over(&old.limits, disks))
            })
            .await?;
        }
        let Some(ttl) = ttl else { return Ok(()) };
        let written = self.update(|record| record.expires = ttl.map(|ttl| SystemTime::now() + ttl));
        self.watch_expiry();
        written
    }
}

fn balloon_pages(bytes: u64, config: MachineConfig) -> Result<u32> {
    let pages =
        u32::try_from(bytes / PAGE_SIZE as u64).ok().filter(|&pages| pages < config.pages());
    pages.ok_or_else(|| {
        Error::Invalid("the balloon must be smaller than the VM's memory".to_owned())
    })
}

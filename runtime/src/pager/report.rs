//! What the page handler says of its VMs at one moment.

use std::collections::HashMap;

use mvm_uffd_handler::VmStatus;

/// The state of paging for all VMs, which it knows by the pids of their VMMs.
pub struct PagerReport {
    pub(crate) handler_pid: Option<u32>,
    /// The error is why the handler said nothing.
    pub(super) vms: Result<HashMap<u32, VmStatus>, String>,
    /// For each VM that the handler could not take: the reason.
    pub(super) unserved: HashMap<u32, String>,
}

impl PagerReport {
    /// Whether the handler has answered.
    pub fn is_answered(&self) -> bool {
        self.vms.is_ok()
    }

    pub fn stalled_vms(&self) -> usize {
        let served = self.vms.iter().flat_map(HashMap::values);
        served.filter(|vm| vm.stall.is_some()).count() + self.unserved.len()
    }

    /// Why a VM has to wait for its pages, if it does.
    pub(crate) fn stall(&self, pid: u32) -> Option<String> {
        match &self.vms {
            Ok(vms) => match vms.get(&pid) {
                Some(status) => status.stall.clone(),
                None => self.unserved.get(&pid).cloned(),
            },
            Err(cause) => Some(format!("the page handler does not answer: {cause}")),
        }
    }

    /// Whether the handler serves a VM, so that a stall of it is the store's doing.
    pub(crate) fn serves(&self, pid: u32) -> bool {
        self.vms.as_ref().is_ok_and(|vms| vms.contains_key(&pid))
    }
}

//! The errors of capturing and restoring.

use mvm_store::Name;

/// Why a snapshot could not be taken or used, or a CPU template applied.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mvm_store::Error),
    #[error("cannot capture the VM: {0}")]
    Capture(#[from] mvm_wire::Error),
    #[error("cannot use the snapshot {name}: {cause}")]
    Unusable { name: Name, cause: mvm_vmm::Error },
    #[error(
        "the snapshot {name} was taken on another kind of CPU: {}\n\
         Restore it on a host like the one it came from, or take it again here.",
        differences.join("; ")
    )]
    Incompatible { name: Name, differences: Vec<String> },
    #[error("the snapshot {0} is Firecracker's, which alone can load it; see `mvm snapshot serve`")]
    Firecrackers(Name),
    #[error("this host's KVM is below that template: it does not offer {}", .0.join(", "))]
    Template(Vec<String>),
}

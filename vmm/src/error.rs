//! The VMM's errors, and the kind under which each is reported to another process.

use std::io;

use mvm_wire::FailureKind;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the VMM. Each message is one line that includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open /dev/kvm: {0}; `mvm doctor` gives the remedy")]
    NoKvm(io::Error),
    #[error("cannot use userfaultfd: {0}; `mvm doctor` gives the remedy")]
    NoUserfaultfd(io::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    /// The request exceeds a limit or does not fit this VM, as when it names a missing device.
    #[error("{0}")]
    Limit(String),
    #[error("not a kernel that mvm can boot: {0}")]
    NotAKernel(String),
    /// `what` is the subject and the verb of the message.
    #[error(
        "{what} at least {needed_mib} MiB of memory, and the VM has {have_mib}; raise --memory"
    )]
    TooLittleMemory { what: &'static str, needed_mib: u64, have_mib: u64 },
    #[error("KVM refused to {action} MSR {index:#x}")]
    Msr { action: &'static str, index: u32 },
    #[error("the saved state is malformed: {0}")]
    BadState(String),
    #[error("the saved state has a part from a newer mvm ({kind}, version {version}); upgrade mvm")]
    NewerState { kind: String, version: u32 },
    #[error(
        "the saved state has a part that is too old for this mvm ({kind}, version {version}); \
         take the snapshot again"
    )]
    OlderState { kind: &'static str, version: u32 },
    /// A vCPU or a device did not freeze before its deadline.
    #[error("{0} did not stop in time; it is most likely waiting for a page from the store")]
    DidNotStop(&'static str),
    #[error(transparent)]
    Wire(#[from] mvm_wire::Error),
}

impl Error {
    /// Where the cause lies, for the process that asked for the failed operation.
    pub fn kind(&self) -> FailureKind {
        match self {
            Self::Limit(_) | Self::NotAKernel(_) | Self::TooLittleMemory { .. } => {
                FailureKind::Input
            }
            Self::BadState(_) | Self::NewerState { .. } | Self::OlderState { .. } => {
                FailureKind::Incompatible
            }
            Self::NoKvm(_)
            | Self::NoUserfaultfd(_)
            | Self::System { .. }
            | Self::Msr { .. }
            | Self::DidNotStop(_)
            | Self::Wire(_) => FailureKind::Host,
        }
    }
}

/// Turns a failed system call into an [`Error::System`] that says what the call was for.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}

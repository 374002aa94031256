//! The errors of this crate, and the API's code for each.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mvm_api::{ErrorCode, InvalidName, Name};
use mvm_wire::units::size;
use mvm_wire::{FailureKind, Refusal};
use tokio::task::JoinError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message includes its cause, and goes to the user unchanged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no VM named {0}; see `mvm ps`")]
    UnknownVm(Name),
    #[error("a VM named {0} already exists; pick another name, or free it with `mvm stop {0}`")]
    VmExists(Name),
    #[error("the VM {name} has ended: {reason}")]
    VmEnded { name: Name, reason: String },
    #[error("the VM {0} is paused; run `mvm resume {0}` first")]
    Paused(Name),
    #[error("the VM {0} is asleep; run `mvm wake {0}` first")]
    Asleep(Name),
    #[error("the VM {0} has not ended; end it with `mvm kill {0}`, or use --force")]
    NotEnded(Name),
    /// `lacks` completes "cannot ...".
    #[error("the VM {name} was booted by an older mvm, so it cannot {lacks}; boot its image again")]
    OldGuest { name: Name, lacks: &'static str },
    #[error(
        "the VM {vm} has the volume {volume}, whose writes a rollback would undo; restore the snapshot \
         under another name, where it has a copy of the volume"
    )]
    RollbackOfVolume { vm: Name, volume: Name },
    #[error(
        "the volume {0} was unlocked, so this VM cannot go on with it; `mvm stop` saves what it wrote"
    )]
    VolumeUnlocked(Name),
    #[error(
        "the volume {0} is not saved yet, so this host keeps its writes and tries again while its daemon runs: {1}"
    )]
    VolumeUnsaved(Name, Box<Self>),
    #[error("these VMs could not be put to sleep, and were left running: {0}")]
    LeftRunning(String),
    #[error("the VM {0} is still booting; try again in a moment")]
    Booting(Name),
    #[error("the VM {0} runs no image, so it has no agent; use `mvm console`")]
    NoAgent(Name),
    /// The agent has refused a request or failed. The message has been made printable.
    #[error("{0}")]
    Guest(String),
    #[error("the guest did not answer the request: {0}")]
    NoAnswer(String),
    #[error("the VM {0} is not reading its console, and too much input is waiting")]
    ConsoleFull(Name),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0} is not installed; run `mvm setup`")]
    NoTool(&'static str),
    /// A call to the VMM of a running VM has failed.
    #[error("cannot {action} the VM {name}: {cause}")]
    Vmm { action: &'static str, name: Name, cause: mvm_wire::Error },
    #[error("cannot start the VM: {0}")]
    Start(Refusal),
    /// `console` is the end of the guest's log, with a line break before each line.
    #[error("the guest did not get ready: {cause}{console}")]
    NotReady { cause: Refusal, console: String },
    #[error(
        "this host is at its limit of {0} cold starts; try again shortly or elsewhere, or raise max_cold_starts"
    )]
    ColdStarts(usize),
    #[error(
        "this host has no room for {} more: its VMs have {} of memory, and may have {}; {}, or raise oversubscription",
        size(*wanted), size(*promised), size(*limit),
        if wanted > limit { "ask for less" } else { "stop some" }
    )]
    HostFull { promised: u64, wanted: u64, limit: u64 },
    #[error("this host has no room for another VM: {0}; stop some VMs, or start it elsewhere")]
    LowMemory(String),
    #[error(
        "--eager would load {} MiB, and memory_budget is {} MiB; leave --eager out, or raise memory_budget",
        needed >> 20, budget >> 20
    )]
    OverBudget { needed: u64, budget: u64 },
    /// The page handler has refused a request, or cannot be reached.
    #[error("{0}")]
    Handler(Refusal),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("the daemon is shutting down")]
    ShuttingDown,
    #[error(transparent)]
    Machine(#[from] mvm_vmm::Error),
    #[error(transparent)]
    Store(#[from] mvm_store::Error),
    #[error(transparent)]
    Linux(#[from] mvm_linux::Error),
    #[error(transparent)]
    Image(#[from] mvm_image::Error),
    #[error(transparent)]
    Snapshot(#[from] mvm_snapshotter::Error),
    #[error("a background task failed: {0}")]
    Task(#[from] JoinError),
}

/// An address that the host cannot listen on.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}{}", listen_hint(cause))]
pub struct ListenError {
    pub address: SocketAddr,
    pub cause: io::Error,
}

fn listen_hint(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "; pick another port, or 0 for a free one",
        io::ErrorKind::AddrNotAvailable => {
            "; give one of this host's addresses, or 0.0.0.0 for all"
        }
        io::ErrorKind::PermissionDenied => "; a port below 1024 needs root",
        _ => "",
    }
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Error {
    /// The code under which the API reports this error.
    pub fn code(&self) -> ErrorCode {
        use mvm_snapshotter::Error as SnapshotError;
        match self {
            Self::Invalid(_) | Self::OverBudget { .. } => ErrorCode::Invalid,
            Self::UnknownVm(_) => ErrorCode::NotFound,
            Self::VmExists(_) => ErrorCode::NameTaken,
            Self::VmEnded { .. } => ErrorCode::VmEnded,
            Self::Paused(_) => ErrorCode::VmPaused,
            Self::Asleep(_) => ErrorCode::VmAsleep,
            Self::NotEnded(_) | Self::LeftRunning(_) => ErrorCode::VmRunning,
            Self::OldGuest { .. } => ErrorCode::Incompatible,
            Self::RollbackOfVolume { .. } | Self::VolumeUnlocked(_) => ErrorCode::VolumeInUse,
            Self::VolumeUnsaved(_, cause) => cause.code(),
            Self::Booting(_) => ErrorCode::VmBooting,
            Self::NoAgent(_) => ErrorCode::NoAgent,
            Self::Guest(_) | Self::NoAnswer(_) => ErrorCode::GuestFailed,
            Self::ConsoleFull(_) => ErrorCode::ConsoleFull,
            Self::Listen(_) => ErrorCode::PortUnavailable,
            Self::ColdStarts(_) => ErrorCode::TooManyColdStarts,
            Self::HostFull { .. } | Self::LowMemory(_) => ErrorCode::HostFull,
            Self::ShuttingDown => ErrorCode::ShuttingDown,
            Self::Start(cause) | Self::NotReady { cause, .. } => match cause.kind {
                FailureKind::Input | FailureKind::Unspecified => ErrorCode::StartFailed,
                other => code_of(other),
            },
            Self::Handler(cause) | Self::Vmm { cause: mvm_wire::Error::Refused(cause), .. } => {
                code_of(cause.kind)
            }
            Self::Machine(error) => code_of(error.kind()),
            Self::Store(error) | Self::Snapshot(SnapshotError::Store(error)) => error.code(),
            Self::Image(error) => error.code(),
            Self::Snapshot(SnapshotError::Capture(_)) => ErrorCode::HostFailed,
            Self::Snapshot(_) => ErrorCode::Incompatible,
            Self::NoTool(_)
            | Self::Vmm { .. }
            | Self::File { .. }
            | Self::System { .. }
            | Self::Linux(_)
            | Self::Task(_) => ErrorCode::HostFailed,
        }
    }

    /// For `map_err`: says what was being done to which file.
    pub fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }

    /// For `map_err`: says what a system call was for.
    pub fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }

    pub(crate) fn start(kind: FailureKind, message: impl std::fmt::Display) -> Self {
        Self::Start(Refusal::new(kind, message))
    }
}

fn code_of(kind: FailureKind) -> ErrorCode {
    match kind {
        FailureKind::Input => ErrorCode::Invalid,
        FailureKind::Incompatible => ErrorCode::Incompatible,
        FailureKind::Store => ErrorCode::StoreFailed,
        FailureKind::StoreDamaged => ErrorCode::StoreDamaged,
        FailureKind::Host | FailureKind::Unspecified => ErrorCode::HostFailed,
    }
}

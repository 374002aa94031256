use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mvm_store::Name;
use mvm_wire::units::size;
use tokio::task::JoinError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message includes its cause, and goes to the user as it is.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no VM named {0}; see `mvm ps`")]
    UnknownVm(Name),
    #[error("a VM named {0} already exists; pick another name, or free it with `mvm stop {0}`")]
    VmExists(Name),
    #[error("there is no pool named {0}; see `mvm pool list`")]
    UnknownPool(Name),
    #[error(
        "a pool named {0} already exists; pick another name, or change that pool with `mvm pool update {0}`"
    )]
    PoolExists(Name),
    #[error("there is no service named {0}; see `mvm service list`")]
    UnknownService(Name),
    #[error(
        "a service named {0} already exists; pick another name, or change that service with `mvm service update {0}`"
    )]
    ServiceExists(Name),
    #[error("mvm {version} has no route {0}; /v1/openapi.json lists its routes", version = env!("CARGO_PKG_VERSION"))]
    UnknownRoute(String),
    #[error("this route does not take {0}")]
    WrongMethod(String),
    #[error("send a token from the service's token file, as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error("{what} is limited to {} at a time", size(*limit as u64))]
    TooLarge { what: &'static str, limit: usize },
    #[error("the pool {name} cannot be filled: {cause}")]
    Refill { name: Name, cause: String },
    #[error("the guest did not answer the request: {0}")]
    NoAnswer(String),
    #[error("the VM {name} has ended: {reason}")]
    VmEnded { name: Name, reason: String },
    #[error("the VM {0} is paused; run `mvm resume {0}` first")]
    Paused(Name),
    #[error("the VM {0} is still booting; try again in a moment")]
    Booting(Name),
    #[error("the VM {0} runs no image, so it has no agent; use `mvm console`")]
    NoAgent(Name),
    /// The agent's own words, made printable.
    #[error("{0}")]
    Guest(String),
    #[error("cannot listen on {address}: {cause}{}", listen_hint(cause))]
    Port { address: SocketAddr, cause: io::Error },
    #[error("{0} is not installed; run `mvm setup`")]
    NoTool(&'static str),
    #[error("the VM {0} is not reading its console, and too much input is waiting")]
    ConsoleFull(Name),
    #[error("cannot {action} the VM {name}: {cause}")]
    Vmm { action: &'static str, name: Name, cause: mvm_wire::Error },
    /// The VMM's own refusal, or the reason that it ended.
    #[error("cannot start the VM: {0}")]
    Launch(String),
    #[error("the guest did not get ready: {why}{console}")]
    NotReady { why: String, console: String },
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
    #[error("{0}")]
    Handler(String),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("a service is already running for {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("the store {store} is in use by {users}; bring it back, or stop or remove them first")]
    StoreInUse { store: String, users: String },
    #[error("the service is shutting down")]
    ShuttingDown,
    #[error(transparent)]
    Machine(#[from] mvm_vmm::Error),
    #[error(transparent)]
    Store(#[from] mvm_store::Error),
    #[error(transparent)]
    Linux(#[from] mvm_linux::Error),
    #[error(transparent)]
    Image(mvm_image::Error),
    #[error(transparent)]
    Snapshot(mvm_snapshotter::Error),
    #[error("a background task failed: {0}")]
    Task(#[from] JoinError),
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

impl From<mvm_snapshotter::Error> for Error {
    fn from(error: mvm_snapshotter::Error) -> Self {
        match error {
            mvm_snapshotter::Error::Store(error) => Self::Store(error),
            other => Self::Snapshot(other),
        }
    }
}

impl From<mvm_image::Error> for Error {
    fn from(error: mvm_image::Error) -> Self {
        match error {
            mvm_image::Error::Store(error) => Self::Store(error),
            other => Self::Image(other),
        }
    }
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}

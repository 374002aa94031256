//! What the owners of named VMs tell the lifecycle's supervisor.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::command::Reply;
use super::{Vm, VmView};
use crate::record::Record;

pub(crate) enum Notice {
    /// The VM is new, has got another process, has gone to sleep or has ended.
    Changed(Vm, Box<VmView>),
    /// The VM that this record was for has been removed, or replaced by a rollback.
    Retired(Vm, Arc<Record>),
    /// The time to live of a VM with volumes is over. Its guest must write them out before it goes.
    Expired(Vm),
    /// Someone needs the sleeping VM.
    WakeWanted(Vm, Reply<()>),
}

/// The receiving end of a registry's notices, for `Lifecycle::supervise`.
pub struct Notices(pub(crate) mpsc::UnboundedReceiver<Notice>);

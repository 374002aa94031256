//! What users can watch of this host's VMs: events, health, and the use of resources.

mod events;
mod filter;
pub(crate) mod health;
mod stats;
mod vm_events;

pub use self::events::{Events, Subscription};
pub use self::filter::{EventFilter, VmFilter};
pub use self::stats::StatsSampler;

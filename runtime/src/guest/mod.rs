//! The ways into a guest: its serial console, its TCP servers, and the agent in a guest that runs an image.

mod agent;
mod console;
mod exec;
mod log_lines;
mod quiesce;
mod remote;
mod request;
mod servers;

pub use self::agent::Agent;
pub(crate) use self::agent::{agent_port, encode_request};
pub use self::console::{Console, LineMatcher};
pub use self::exec::StreamRequest;
pub(crate) use self::quiesce::QuiesceGuard;
pub use self::request::CheckedRequest;
pub use self::servers::{GuestServers, HttpConnection};

/// The first revision of the agent that sends its command's output apart from the serial console,
/// reports its health, and relays datagrams.
pub(crate) const AGENT_REVISION_2: u32 = 2;
/// The first revision of the agent that can trust the host's certificate authority.
pub(crate) const AGENT_REVISION_3: u32 = 3;

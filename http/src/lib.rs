//! An HTTP server with TLS and graceful draining, for the REST API, each service's proxy and the router.
//! It also has what those two proxies share. It knows nothing of routes or VMs.

#![forbid(unsafe_code)]

pub mod forwarding;
mod host_header;
mod refusal;
pub mod router_protocol;
mod server;
mod tls;
mod tokens;

pub use self::host_header::check_host;
pub use self::refusal::Refusal;
pub use self::server::{Server, listen, set_socket_options};
pub use self::tls::{Tls, TlsError};
pub use self::tokens::{Tokens, TokensError};

//! An HTTP/1.1 server with TLS and graceful draining, for the REST API and for each service's proxy.
//! It knows nothing of routes or VMs.

#![forbid(unsafe_code)]

mod host_header;
mod server;
mod tls;

pub use self::host_header::check_host;
pub use self::server::{Server, listen};
pub use self::tls::{Tls, TlsError};

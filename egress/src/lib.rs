//! Filters a guest's outbound traffic by address and by domain, and adds secrets to its HTTPS requests.
//!
//! A [`Filter`] is the far end of the guest's network link. It answers the DNS query for an allowed name
//! with the address of its own proxy. The proxy takes the name from each connection's TLS greeting or
//! `Host` header, resolves it on the host, and connects to that address. So the guest never chooses the
//! address behind a name. Packets for allowed addresses go on to passt.
//!
//! This crate knows nothing of VMs, and trusts nothing that arrives on the link.

#![forbid(unsafe_code)]

mod authority;
mod dns;
mod domain;
mod filter;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzz;
mod greeting;
mod http;
mod link;
mod proxy;
mod refusals;
mod rules;
mod tcp;

pub use self::authority::Authority;
pub use self::filter::{Filter, GuestNetwork};
pub use self::refusals::{Reason, Refusal};
pub use self::rules::{Rule, Rules};

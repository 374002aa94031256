//! A guest's side of the devices, for the tests and the fuzzers.

#![allow(clippy::unwrap_used)]
#![cfg_attr(not(test), allow(dead_code))]

pub(super) mod driver;
pub mod fuzz;

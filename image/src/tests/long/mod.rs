//! Tests that need a server, or take long.

mod memory;
mod registry;

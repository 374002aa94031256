//! mvm beside Firecracker: as the store and page handler of its snapshots, and in its place.

mod api;
mod client;
mod devices;
mod jailer;
pub mod pages;
mod real;

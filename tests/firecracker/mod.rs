//! mvm beside Firecracker: as the store and page handler of its snapshots, and in its place.

mod client;
mod pages;
mod real;

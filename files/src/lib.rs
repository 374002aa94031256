//! File operations that several crates need: replacing a file atomically, and finding the data in
//! a sparse one. This crate knows nothing of what the files hold.

#![forbid(unsafe_code)]

mod atomic;
mod sparse;

pub use atomic::{Durability, folder_of, replace, sync_folder};
pub use sparse::{data_ranges, next_data, next_hole};

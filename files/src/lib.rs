//! File operations that several crates need: replacing a file atomically, finding the data in a sparse
//! one, and reading a small text file. This crate knows nothing of what the files hold.

#![forbid(unsafe_code)]

mod atomic;
mod sparse;
mod text;

pub use atomic::{Durability, create, exchange, folder_of, is_temporary, replace, sync_folder};
pub use sparse::{data_ranges, next_data, next_hole};
pub use text::read_text;

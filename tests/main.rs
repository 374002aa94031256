//! End-to-end tests of the built programs. They are one binary, so that they share one MinIO and
//! one lab. `scripts/test` installs what they need.

#![allow(clippy::unwrap_used)]

mod bad_input;
mod bench;
mod commands;
mod crashes;
mod damage;
mod forks;
mod guests;
mod lab;
mod linux;
mod live;
mod long;
mod pools;
mod restore;
mod s3;
mod sharing;
mod support;
mod working_sets;

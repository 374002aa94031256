//! End-to-end tests of the built programs. They are one binary, so that they share one MinIO and
//! one lab. `scripts/test` installs what they need.

#![allow(clippy::unwrap_used)]

mod api;
mod backends;
mod bad_input;
mod bench;
mod cache_server;
mod caches;
mod collection;
mod commands;
mod confinement;
mod crashes;
mod damage;
mod encryption;
mod error_codes;
mod firecracker;
mod forks;
mod golden;
mod guests;
mod guides;
mod integrity;
mod lab;
mod lasting;
mod layers;
mod linux;
mod live;
mod long;
mod machine;
mod model;
mod monitoring;
mod outages;
mod pools;
mod preloading;
mod pvh;
mod races;
mod requests;
mod restore;
mod router;
mod s3;
mod services;
mod sharing;
mod stress;
mod support;
mod tools;
mod transfers;
mod unikernels;
mod working_sets;

//! Whole imports into a store in a folder. `fsck.erofs`, `umoci`, `skopeo` and GNU `tar` are the
//! oracles. None of these tests needs root.

mod bad_input;
mod credentials;
mod layers;
mod long;
mod metadata;
mod privacy;
mod sharing;
mod sources;
mod support;
mod tokens;

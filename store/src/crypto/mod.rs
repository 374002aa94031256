//! Encryption keys. A tenant's key wraps each manifest's data key, a manifest holds the roots of
//! its maps, and each node of a map holds the keys of its children.
//!
//! So a reader of a map needs only the map's root, and a change of the tenant's key rewrites only
//! manifests. `docs/reference/encryption.md` says what this hides, and from whom.

mod file;
mod kms;
mod tenant;

pub use mvm_crypto::Secret;

pub use self::file::generate_key;
pub(crate) use self::kms::DataKeyCache;
pub use self::tenant::KeySource;
pub(crate) use self::tenant::{Envelope, Tenant, Unwrapped};

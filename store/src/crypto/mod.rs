//! Keys. A tenant's key wraps each manifest's, and each node of a map holds its children's.
//!
//! So a map's root is all that its reader needs, and a change of the tenant's key touches only
//! manifests. `docs/encryption.md` says what this hides, and from whom.

mod file;
mod kms;
mod secret;
mod tenant;

pub use self::file::generate_key;
pub(crate) use self::kms::DataKeys;
pub use self::secret::Secret;
pub use self::tenant::KeySource;
pub(crate) use self::tenant::{Envelope, Tenant, Unwrapped};

//! Refuses to start a VM whose pages this host could not protect with a lease.
//!
//! The page handler writes a VM's lease in the background. If the store denies that, as it does to
//! read-only credentials, a collector on another host may delete pages that the VM has yet to read.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use mvm_store::{AwsEnv, Error as StoreError, Store, StoreUrl};
use mvm_wire::FailureKind;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::settings::HostSettings;

/// How long the first check of a store may take. That covers a store which throttles its writers.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a later check may hold up a start.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// Each rotation of a caller's credentials makes a new entry, so old ones must go.
const MAX_ENTRIES: usize = 256;

/// When each store last passed the check, with each caller's credentials.
#[derive(Default)]
pub struct LeaseChecks(Mutex<HashMap<(StoreUrl, AwsEnv), Instant>>);

/// What the caller knows of a store's earlier checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum History {
    Unknown,
    /// A VM of this store runs already, so the store has passed, if only under an earlier daemon.
    HasPassed,
}

impl LeaseChecks {
    /// Like `require`, but does nothing for a store that has never passed.
    pub(crate) async fn renew(&self, store: &Store, settings: &HostSettings) -> Result<()> {
        let has_passed = self.0.lock().contains_key(&caller(store));
        if has_passed { self.require(store, History::Unknown, settings).await } else { Ok(()) }
    }

    /// Fails if this host may not write a lease in `store`. It writes a test lease at most once in each
    /// renewal period. An outage of a store that has passed before is no failure, and nor is a full
    /// disk: the handler writes the VM's lease when it can.
    pub(crate) async fn require(
        &self,
        store: &Store,
        history: History,
        settings: &HostSettings,
    ) -> Result<()> {
        let caller = caller(store);
        let passed = self.0.lock().get(&caller).copied();
        let is_recent =
            |passed: Instant| passed.elapsed() < settings.limits.tuning.renewal_period();
        if settings.allow_unleased || passed.is_some_and(is_recent) {
            return Ok(());
        }
        let is_recheck = passed.is_some() || history == History::HasPassed;
        let limit = if is_recheck { RECHECK_TIMEOUT } else { FIRST_CHECK_TIMEOUT };
        match write_lease(store, limit).await {
            Ok(()) => {}
            Err(error) if is_recheck && !is_denial(&error) => {
                // Postpone the next check. A fork under a new daemon finds no entry and makes none, so the
                // next restore does a full check.
                self.0.lock().entry(caller).and_modify(|passed| *passed = Instant::now());
                return Ok(());
            }
            Err(error) => {
                self.0.lock().remove(&caller);
                return Err(explain(error));
            }
        }
        let mut entries = self.0.lock();
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(caller, Instant::now());
        Ok(())
    }
}

fn caller(store: &Store) -> (StoreUrl, AwsEnv) {
    (store.config().url.clone(), store.config().aws.clone())
}

/// The same check for a program that serves pages without the daemon.
pub async fn require_lease_access(store: &Store, settings: &HostSettings) -> Result<()> {
    if settings.allow_unleased {
        return Ok(());
    }
    write_lease(store, FIRST_CHECK_TIMEOUT).await.map_err(explain)
}

async fn write_lease(store: &Store, limit: Duration) -> Result<(), StoreError> {
    match timeout(limit, store.check_lease_access()).await {
        Ok(Err(error)) if error.is_full() => Ok(()),
        Ok(result) => result,
        Err(_) => {
            let (object, cause) = (store.config().url.to_string(), "no reply in time".to_owned());
            Err(StoreError::Unavailable { action: "write to", object, cause })
        }
    }
}

/// Whether the store answered that this host may not write, which waiting does not cure.
fn is_denial(error: &StoreError) -> bool {
    match error {
        StoreError::Refused { .. } => true,
        StoreError::Io { cause, .. } => {
            matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
        }
        _ => false,
    }
}

/// Adds the remedies to a denial. Any other failure is an outage, which none of them would help.
fn explain(cause: StoreError) -> Error {
    if !is_denial(&cause) {
        return cause.into();
    }
    Error::start(
        FailureKind::Store,
        format!(
            "this host cannot write a lease, so `mvm store gc` could delete pages that the VM needs \
         ({cause}); let it write under leases/, start from a `mvm snapshot copy` in a local store, \
         or accept that risk with `allow_unleased = true` in config.toml"
        ),
    )
}

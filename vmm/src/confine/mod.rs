//! The VMM's sandbox. It takes from this process all that a VMM does not need, before any guest
//! code runs.
//!
//! `docs/reference/security.md` says what each layer stops.

mod jail;
mod seccomp;
mod syscalls;
#[cfg(test)]
mod tests;
mod threads;

use std::fmt;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use serde::{Deserialize, Serialize};

pub(crate) use self::jail::without_admin;
pub(crate) use self::threads::{ParkedThread, ThreadRole};
use crate::error::Result;

/// One layer of the sandbox between a VMM and its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protection {
    Seccomp,
    Landlock,
    NoCapabilities,
    Namespaces,
    EmptyRoot,
    OwnUid,
    /// The VMM is in a cgroup of its own. The process that starts the VMM sees to that.
    Cgroup,
}

impl Protection {
    pub const ALL: [Self; 7] = [
        Self::Seccomp,
        Self::Landlock,
        Self::NoCapabilities,
        Self::Namespaces,
        Self::EmptyRoot,
        Self::OwnUid,
        Self::Cgroup,
    ];
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Applies the sandbox, and returns the layers that are in force. Seccomp is required. Each other
/// layer is applied if the host and the user's privileges allow it. Threads that were started
/// earlier are not covered.
pub(crate) fn confine() -> Result<Vec<Protection>> {
    let others = confine_without_seccomp();
    seccomp::install()?;
    Ok([Protection::Seccomp].into_iter().chain(others).collect())
}

/// Applies each layer but the system call filter, and returns those that are in force.
pub(crate) fn confine_without_seccomp() -> Vec<Protection> {
    let has_namespaces = jail::unshare().is_ok();
    let has_empty_root = has_namespaces && jail::enter_empty_root().is_ok();
    jail::drop_bounding_set();
    let has_own_uid = jail::take_own_uid().is_ok();
    let layers = [
        (Protection::NoCapabilities, jail::drop_capabilities().is_ok()),
        (Protection::Landlock, enter_landlock().is_ok_and(|it| it != RulesetStatus::NotEnforced)),
        (Protection::Namespaces, has_namespaces),
        (Protection::EmptyRoot, has_empty_root),
        (Protection::OwnUid, has_own_uid),
    ];
    Protection::ALL.into_iter().filter(|&it| layers.contains(&(it, true))).collect()
}

/// Enters a Landlock ruleset without rules, which denies all that the kernel can deny. Open
/// descriptors keep working.
fn enter_landlock() -> Result<RulesetStatus, landlock::RulesetError> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .handle_access(AccessNet::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?;
    Ok(ruleset.create()?.restrict_self()?.ruleset)
}

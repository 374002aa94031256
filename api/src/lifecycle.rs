//! Ending a VM's command, starting it again, and the policy that does so by itself.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Name, Restored};

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KillVm {
    /// A name such as `HUP` or `SIGRTMIN+3`, or a number. Without one it is SIGKILL, or with
    /// `timeout_ms` the image's stop signal.
    pub signal: Option<String>,
    /// Waits this long for the command to end after the signal, and then sends SIGKILL.
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartVm {
    /// Without one, the kernel that the VM last booted, or else the daemon's default.
    pub kernel: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestartVm {
    /// Without one, the image's stop signal.
    pub signal: Option<String>,
    /// How long the command may take to end before it is killed. Without one, 10 s.
    pub timeout_ms: Option<u64>,
    /// Without one, the kernel that the VM last booted, or else the daemon's default.
    pub kernel: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RemoveVm {
    /// Removes it even if it has not ended.
    pub force: bool,
}

/// The reply to a wake.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Woken {
    pub name: Name,
    /// The times of the wake, or null if the VM was awake.
    pub woken: Option<Restored>,
}

/// When a VM that has ended is started again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String", extend("pattern" = "^(no|always|unless-stopped|on-failure(:[0-9]{1,9})?)$"))]
pub enum RestartPolicy {
    No,
    /// Unless a user has killed it.
    Always,
    /// If its exit code is not 0, and at most so many times.
    OnFailure(Option<u32>),
}

impl RestartPolicy {
    /// Whether a VM that has been restarted so many times is restarted after this exit code.
    pub fn restarts(self, exit_code: u8, restarts: u32) -> bool {
        match self {
            Self::No => false,
            Self::Always => true,
            Self::OnFailure(most) => exit_code != 0 && most.is_none_or(|most| restarts < most),
        }
    }
}

impl FromStr for RestartPolicy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "it is one of no, always, unless-stopped, on-failure and on-failure:N";
        match text.trim().to_ascii_lowercase().as_str() {
            "no" => Ok(Self::No),
            "always" | "unless-stopped" => Ok(Self::Always),
            "on-failure" => Ok(Self::OnFailure(None)),
            other => {
                let most = other.strip_prefix("on-failure:").and_then(|it| it.parse().ok());
                // As in Docker, 0 means no limit.
                Ok(Self::OnFailure(Some(most.ok_or(FORMS)?).filter(|&most| most > 0)))
            }
        }
    }
}

impl fmt::Display for RestartPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::No => f.write_str("no"),
            Self::Always => f.write_str("always"),
            Self::OnFailure(None) => f.write_str("on-failure"),
            Self::OnFailure(Some(most)) => write!(f, "on-failure:{most}"),
        }
    }
}

impl TryFrom<String> for RestartPolicy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<RestartPolicy> for String {
    fn from(policy: RestartPolicy) -> Self {
        policy.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_restarts_as_dockers_does() {
        for (text, exit_code, restarts, expected) in [
            ("no", 1, 0, false),
            ("Always", 0, 9, true),
            ("unless-stopped", 0, 9, true),
            ("on-failure", 0, 0, false),
            ("on-failure", 1, 99, true),
            ("on-failure:2", 1, 1, true),
            ("on-failure:2", 1, 2, false),
            ("on-failure:0", 1, 2, true),
        ] {
            let policy: RestartPolicy = text.parse().unwrap();
            assert_eq!(policy.restarts(exit_code, restarts), expected, "{text}");
            assert_eq!(policy.to_string().parse(), Ok(policy));
        }
        assert!(
            ["", "yes", "on-failure:", "always:3"]
                .iter()
                .all(|it| it.parse::<RestartPolicy>().is_err())
        );
    }
}

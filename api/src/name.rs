//! The names of VMs, snapshots, images, pools and services.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why some text is no [`Name`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidName(String);

/// A name that is safe as a file name, an object key and a part of a URL.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9][A-Za-z0-9._-]*$", "maxLength" = Name::MAX_LEN))]
pub struct Name(String);

impl Name {
    pub const MAX_LEN: usize = 64;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        let problem = if text.is_empty() {
            "a name cannot be empty".to_owned()
        } else if let Some(c) = text.chars().find(|&c| !allowed(c)) {
            let path = if c == '/' { "be a path or " } else { "" };
            format!("a name cannot {path}hold {c:?}; use letters, digits, '.', '_' and '-'")
        } else if text.len() > Self::MAX_LEN {
            format!("a name has at most {} characters, and this has {}", Self::MAX_LEN, text.len())
        } else if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            "a name must start with a letter or a digit".to_owned()
        } else {
            return Ok(Self(text));
        };
        Err(InvalidName(problem))
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_names_are_kept_as_typed() {
        for name in ["a", "App-v1.2_rc", "7", &"x".repeat(64)] {
            assert_eq!(name.parse::<Name>().unwrap().as_str(), name);
        }
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let long = "x".repeat(65);
        for (name, cause) in [
            ("", "empty"),
            ("../x", "be a path"),
            ("..", "start with"),
            ("-f", "start with"),
            ("a b", "hold ' '"),
            ("é", "hold 'é'"),
            (&long, "at most 64"),
        ] {
            let error = name.parse::<Name>().unwrap_err().to_string();
            assert!(error.contains(cause), "{name:?}: {error}");
        }
    }
}

//! Which store to use, and as whom. These are plain values that pass between processes.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use serde::{Deserialize, Serialize};

use crate::{Error, KeySource, Result};

/// Everything that is needed to open a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreConfig {
    pub url: StoreUrl,
    pub aws: AwsEnv,
    pub key: KeySource,
    /// Whether new chunks are compressed. Both kinds of chunk can always be read.
    pub compress: bool,
}

impl StoreConfig {
    /// Drops `aws` unless the store is in S3 or the key is in KMS.
    pub fn new(url: StoreUrl, aws: AwsEnv, key: KeySource) -> Self {
        let is_needed = matches!(url, StoreUrl::S3 { .. }) || matches!(key, KeySource::Kms(_));
        Self { url, aws: if is_needed { aws } else { AwsEnv::default() }, key, compress: true }
    }
}

impl From<StoreUrl> for StoreConfig {
    fn from(url: StoreUrl) -> Self {
        Self::new(url, AwsEnv::default(), KeySource::None)
    }
}

/// A store's location, in a normal form so that two spellings of it compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum StoreUrl {
    /// An absolute path.
    Dir(PathBuf),
    /// `prefix` has no slash at either end, and may be empty.
    S3 { bucket: String, prefix: String },
}

impl StoreUrl {
    /// Reads a URL or a path. A relative path is taken from `dir`.
    pub fn parse_in(text: &str, dir: &Path) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(format!("cannot use {text:?} as a store: {why}"));
        let path = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => {
                return Self::parse_s3(rest).map_err(invalid);
            }
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") => path,
            Some(_) => return Err(invalid("give a directory or s3://bucket/prefix")),
            None if is_mistyped_url(text) => {
                return Err(invalid(
                    "write s3://bucket/prefix, or put ./ before a directory of that name",
                ));
            }
            None => text,
        };
        resolve(path, dir).map(Self::Dir).map_err(|why| invalid(&why))
    }

    fn parse_s3(rest: &str) -> Result<Self, &'static str> {
        let mut parts = rest.split('/');
        let bucket = parts.next().unwrap_or_default();
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        if bucket.is_empty() || !bucket.chars().all(allowed) {
            return Err("s3:// must be followed by a bucket; a server goes in AWS_ENDPOINT_URL");
        }
        let parts: Vec<&str> = parts.filter(|part| !part.is_empty()).collect();
        if parts.iter().any(|part| matches!(*part, "." | "..")) {
            return Err("a prefix cannot hold . or ..");
        }
        Ok(Self::S3 { bucket: bucket.to_owned(), prefix: parts.join("/") })
    }
}

/// The absolute form of a path that a user wrote.
pub(crate) fn resolve(path: &str, dir: &Path) -> Result<PathBuf, String> {
    if path.is_empty() {
        return Err("the path is empty".to_owned());
    }
    let path = match (Path::new(path).strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => dir.join(path),
    };
    let path = path::absolute(path).map_err(|cause| cause.to_string())?;
    path.to_str().ok_or("its full path is not UTF-8")?;
    Ok(path.components().collect())
}

/// Whether text without `://` starts with a URL scheme all the same, as `s3:bucket` does.
fn is_mistyped_url(text: &str) -> bool {
    let schemes = ["s3", "file", "http", "https"];
    text.split_once(':')
        .is_some_and(|(start, _)| schemes.iter().any(|s| start.eq_ignore_ascii_case(s)))
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_in(text, Path::new(""))
    }
}

impl TryFrom<String> for StoreUrl {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<&StoreUrl> for mvm_api::StoreUrl {
    fn from(url: &StoreUrl) -> Self {
        Self(url.to_string())
    }
}

impl From<StoreUrl> for String {
    fn from(url: StoreUrl) -> Self {
        url.to_string()
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dir(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// The environment variables that tell the AWS SDK who the caller is. They may hold secrets.
///
/// The variables are passed between processes, rather than the credentials that they lead to, so
/// that any process can refresh the credentials.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AwsEnv(BTreeMap<String, String>);

impl AwsEnv {
    /// This process's variables, with paths made absolute so that they hold anywhere.
    pub fn current() -> Self {
        let text = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        text.map(|(name, value)| {
            let is_path = name.ends_with("_FILE") || name == "AWS_CA_BUNDLE";
            match path::absolute(&value) {
                Ok(path) if is_path && !value.starts_with('~') => {
                    (name, path.display().to_string())
                }
                _ => (name, value),
            }
        })
        .collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

impl FromIterator<(String, String)> for AwsEnv {
    /// Keeps `AWS_*`, `HOME` for the profiles under it, and the variables that name an HTTP proxy.
    /// An empty variable counts as unset.
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        const PROXY: [&str; 6] =
            ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy"];
        let wanted =
            |name: &str| name.starts_with("AWS_") || name == "HOME" || PROXY.contains(&name);
        Self(variables.into_iter().filter(|(name, v)| wanted(name) && !v.is_empty()).collect())
    }
}

impl fmt::Debug for AwsEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String> {
        StoreUrl::parse_in(text, Path::new("/home")).map(String::from)
    }

    #[test]
    fn spellings_of_one_store_are_equal() {
        for text in ["s3://b/p/q", "S3://b/p/q/", "s3://b//p//q"] {
            assert_eq!(parse(text).unwrap(), "s3://b/p/q");
        }
        for text in ["/home/s", "s", "./s/", "file:///home/s", "/home//s/."] {
            assert_eq!(parse(text).unwrap(), "/home/s");
        }
        assert_eq!(parse("s3://b/").unwrap(), "s3://b");
    }

    #[test]
    fn what_is_no_store_is_refused() {
        for text in ["", "s3://", "s3://host:9000/b", "s3://b/../c", "http://host/b"] {
            assert!(matches!(parse(text), Err(Error::Invalid(_))), "{text:?}");
        }
    }

    #[test]
    fn a_url_that_lacks_a_slash_is_not_taken_for_a_directory() {
        for text in ["s3:/b/p", "s3:b", "S3:b", "s3:", "file:/s", "https:/host/b"] {
            assert!(parse(text).unwrap_err().to_string().contains("write s3://"), "{text:?}");
        }
        assert_eq!(parse("./s3:b").unwrap(), "/home/s3:b");
        assert_eq!(parse("at-12:30").unwrap(), "/home/at-12:30");
    }

    #[test]
    fn secrets_stay_out_of_debug_output() {
        let pairs = [("AWS_SECRET_ACCESS_KEY", "hunter2"), ("PATH", "/bin"), ("AWS_PROFILE", "")];
        let aws: AwsEnv = pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).into_iter().collect();
        assert_eq!(format!("{aws:?}"), r#"{"AWS_SECRET_ACCESS_KEY"}"#);
    }
}

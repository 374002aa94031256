//! Validates a caller's AWS settings before the SDK sees them. The SDK panics on several wrong
//! settings, and a panic would end a process that serves other callers too.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::{io, iter};

use aws_config::profile::{self, ProfileSet};
use aws_config::retry::RetryMode;
use aws_types::os_shim_internal::{Env, Fs};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::{AwsEnv, Error, Result};

/// The settings that go into a request's signature: each one's variable, and its key in a profile.
const SIGNED: [(&str, &str); 5] = [
    ("AWS_ACCESS_KEY_ID", "aws_access_key_id"),
    ("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key"),
    ("AWS_SESSION_TOKEN", "aws_session_token"),
    ("AWS_REGION", "region"),
    ("AWS_DEFAULT_REGION", "region"),
];
/// The variables that must hold an HTTP URL.
const URLS: [&str; 6] = [
    "AWS_ENDPOINT_URL_KMS",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
];
const DEFAULT_ATTEMPTS: &str = "8";
const RELATIVE_URL: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";

/// Validates the caller's settings, and returns the environment for the SDK, with mvm's defaults
/// added.
pub(super) async fn sdk_env(aws: &AwsEnv) -> Result<Env> {
    let mut variables: HashMap<String, String> =
        aws.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    // Profile files that do not parse give the SDK no settings either. The SDK reports that if it
    // needs them.
    let profiles = profiles(&Env::from(variables.clone())).await.unwrap_or_default();
    check(aws, &profiles)?;

    // Off EC2, asking the instance metadata service stalls for seconds. So it is opt-in here.
    let switch = variables.entry("AWS_EC2_METADATA_DISABLED".to_owned()).or_default();
    *switch = (!switch.eq_ignore_ascii_case("false")).to_string();
    // Other AWS tools have modes that this SDK lacks, such as `legacy`.
    let mode = aws.get("AWS_RETRY_MODE").or(profiles.get("retry_mode"));
    if mode.is_some_and(|mode| mode.parse::<RetryMode>().is_err()) {
        variables.insert("AWS_RETRY_MODE".to_owned(), "standard".to_owned());
    }
    if profiles.get("max_attempts").is_none() {
        variables.entry("AWS_MAX_ATTEMPTS".to_owned()).or_insert(DEFAULT_ATTEMPTS.to_owned());
    }
    Ok(Env::from(variables))
}

async fn profiles(env: &Env) -> Option<ProfileSet> {
    profile::load(&Fs::real(), env, &Default::default(), None).await.ok()
}

/// Refuses the settings on which the SDK would panic. The messages leave the values out, since some
/// are secret.
fn check(aws: &AwsEnv, profiles: &ProfileSet) -> Result<()> {
    let refuse = |what: &str, why: &str| Err(Error::Invalid(format!("cannot use {what}: {why}")));
    let in_profile = |key: &str, name: &str| format!("{key} of the AWS profile {name:?}");
    let selected = profiles.selected_profile();

    // A role is assumed with the keys of its source profile. The chain of those may be a loop.
    let chain = iter::successors(profiles.get_profile(selected), |profile| {
        profiles.get_profile(profile.get("source_profile")?)
    });
    let chain: Vec<_> = chain.take(profiles.profiles().count()).collect();
    for (variable, key) in SIGNED {
        let why = "it holds a line break or another control character";
        match aws.get(variable) {
            Some(value) if !fits_header(value) => return refuse(variable, why),
            Some(_) => {}
            None => {
                if let Some(bad) = chain.iter().find(|it| !it.get(key).is_none_or(fits_header)) {
                    return refuse(&in_profile(key, bad.name()), why);
                }
            }
        }
    }

    let attempts = match aws.get("AWS_MAX_ATTEMPTS") {
        Some(value) => Some(("AWS_MAX_ATTEMPTS".to_owned(), value)),
        None => profiles.get("max_attempts").map(|it| (in_profile("max_attempts", selected), it)),
    };
    if let Some((what, value)) = attempts
        && value.parse::<NonZeroU32>().is_err()
    {
        return refuse(&what, "it must be a whole number above 0");
    }

    for variable in URLS {
        if aws.get(variable).is_some_and(|url| !is_http(url)) {
            return refuse(variable, "it must start with http:// or https://");
        }
    }
    if aws.get(RELATIVE_URL).is_some_and(|path| !path.starts_with('/')) {
        return refuse(RELATIVE_URL, "it must start with /");
    }
    Ok(())
}

/// Whether a value can be sent in an HTTP header.
pub(super) fn fits_header(value: &str) -> bool {
    !value.contains(char::is_control)
}

fn is_http(url: &str) -> bool {
    url.split_once("://").is_some_and(|(scheme, _)| {
        scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https")
    })
}

/// Reads a file of one or more certificates, all of which TLS accepts.
pub(super) async fn ca_bundle(path: &str) -> Result<Vec<u8>> {
    let invalid = |why: &str| Error::Invalid(format!("cannot use AWS_CA_BUNDLE {path}: {why}"));
    let unreadable = |cause: io::Error| Error::Io {
        action: "read AWS_CA_BUNDLE",
        object: path.to_owned(),
        cause,
    };
    if !tokio::fs::metadata(path).await.map_err(unreadable)?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    let pem = tokio::fs::read(path).await.map_err(unreadable)?;
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        if !certificate.is_ok_and(|certificate| roots.add(certificate).is_ok()) {
            return Err(invalid(&format!("its certificate {} is malformed", roots.len() + 1)));
        }
    }
    if roots.is_empty() {
        return Err(invalid("it holds no certificate in PEM form"));
    }
    Ok(pem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_of_the_wrong_shape_is_refused_by_name() {
        for variable in URLS.into_iter().chain([RELATIVE_URL]) {
            let aws = [(variable.to_owned(), "127.0.0.1:9".to_owned())].into_iter().collect();
            let error = check(&aws, &ProfileSet::default()).unwrap_err().to_string();
            assert!(error.starts_with(&format!("cannot use {variable}: it must start")), "{error}");
        }
    }
}

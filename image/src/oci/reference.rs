//! Parses and prints image references, such as `python:3.12` or `quay.io/a/b@sha256:...`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::digest::Digest;
use crate::error::quoted;
use crate::{Error, Result};

pub(super) const DOCKER_HUB: &str = "docker.io";

/// An image in a registry, spelled out as Docker does: `python` is
/// `docker.io/library/python:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(super) registry: String,
    pub(super) repository: String,
    pub(super) tag: Option<String>,
    /// If there is both a digest and a tag, the digest decides.
    pub(super) digest: Option<Digest>,
}

impl Reference {
    /// The last part of the repository's name, and the tag, for use in an image's default name.
    pub(crate) fn short(&self) -> String {
        let last = self.repository.rsplit('/').next().unwrap_or_default();
        self.tag.as_ref().map_or_else(|| last.to_owned(), |tag| format!("{last}-{tag}"))
    }

    pub(super) fn is_loopback(&self) -> bool {
        let host = split_port(&self.registry).0.trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|flaw| Error::Reference { text: quoted(text.as_bytes()), flaw })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

fn parse(text: &str) -> Result<Reference, &'static str> {
    if text.contains("://") {
        return Err("leave out the scheme");
    }
    let (text, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
    let digest = digest.map(|digest| Digest::try_from(digest.to_owned())).transpose();
    let digest = digest.map_err(|_| "a digest is sha256: and 64 lower-case hex digits")?;
    let (name, tag) = match text.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (text, digest.is_none().then_some("latest")),
    };
    let is_host = |first: &str| {
        first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_ascii_uppercase())
    };
    let (registry, path) =
        name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
    let registry = match registry.to_ascii_lowercase() {
        legacy if legacy == "index.docker.io" => DOCKER_HUB.to_owned(),
        registry => registry,
    };
    let is_official = registry == DOCKER_HUB && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.to_owned() };

    if !is_registry(&registry) {
        Err("the registry's host or port is malformed")
    } else if !repository.split('/').all(is_component) {
        Err("a name has lower-case letters and digits, joined by '.', '_', '-' or '/'")
    } else if registry.len() + repository.len() >= 255 {
        Err("a name has at most 255 characters")
    } else if !tag.is_none_or(is_tag) {
        Err("a tag has 1 to 128 letters, digits, '_', '.' and '-', and starts with no '.' or '-'")
    } else {
        Ok(Reference { registry, repository, tag: tag.map(str::to_owned), digest })
    }
}

fn split_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (registry, None),
    }
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = split_port(registry);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

fn is_component(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|b| b == b'-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_joint)
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_spelled_out_as_docker_does() {
        let pinned = format!("quay.io/a/b@sha256:{}", "0".repeat(64));
        for (short, full) in [
            ("python", "docker.io/library/python:latest"),
            ("index.docker.io/python:3.12", "docker.io/library/python:3.12"),
            ("some/app__x--y:V_1", "docker.io/some/app__x--y:V_1"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
            (&pinned, &pinned),
        ] {
            let reference: Reference = short.parse().unwrap();
            assert_eq!(reference.to_string(), full);
            assert_eq!(full.parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn each_refusal_names_its_cause() {
        for (text, cause) in [
            ("", "a name has"),
            ("Python", "lower-case"),
            ("a/../b", "a name has"),
            ("./app", "host or port"),
            ("host:99999/app", "host or port"),
            ("https://host/app", "scheme"),
            ("app:", "a tag has"),
            ("app@sha256:12", "a digest is"),
            (&"a".repeat(255), "at most 255"),
        ] {
            let error = text.parse::<Reference>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    #[test]
    fn only_this_host_counts_as_loopback() {
        let is_loopback = |host| parse(&format!("{host}/app")).unwrap().is_loopback();
        assert!(
            ["localhost", "localhost:1", "127.9.8.7:80", "[::1]", "[::1]:5"]
                .into_iter()
                .all(is_loopback)
        );
        assert!(
            !["localhost.example", "127.0.0.1.example", "10.0.0.1", "[::2]"]
                .into_iter()
                .any(is_loopback)
        );
    }
}

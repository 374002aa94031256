//! Reads the address in `MVM_HOST`.

use std::net::IpAddr;
use std::path::PathBuf;

const FORMS: &str = "write it like https://HOST:PORT, http://127.0.0.1:PORT or unix:///PATH";

/// Where a daemon listens.
#[derive(Debug, PartialEq)]
pub(super) enum Host {
    Unix(PathBuf),
    /// `ADDRESS:PORT` without TLS. The address is on loopback.
    Loopback(String),
    /// `HOST:PORT`.
    Tls(String),
}

impl Host {
    /// An address with `tcp://` or without a scheme uses TLS, unless it is on loopback and the user
    /// has named no authority to trust. An error never quotes the text, which may hold a secret.
    pub fn parse(text: &str, has_ca_file: bool) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("tcp", text));
        let scheme = scheme.to_ascii_lowercase();
        if scheme == "unix" {
            return if rest.starts_with('/') { Ok(Self::Unix(rest.into())) } else { Err(FORMS) };
        }
        let rest = rest.trim_end_matches('/').to_ascii_lowercase();
        if rest.contains('@') {
            return Err("it cannot hold a user or a password; put the token in MVM_TOKEN");
        }
        let (name, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
            Some((name, port)) => (name, port.parse::<u16>().map_err(|_| FORMS)?),
            None if scheme == "https" => (&*rest, 443),
            None => return Err(FORMS),
        };
        let address: Option<IpAddr> = match name.strip_prefix('[') {
            Some(v6) => v6.strip_suffix(']').and_then(|it| it.parse().ok()).map(IpAddr::V6),
            None => name.parse().ok().map(IpAddr::V4),
        };
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if name.is_empty() || address.is_none() && !is_name {
            return Err(FORMS);
        }
        // No resolver gets to say where a token goes in the clear.
        let loopback = match address {
            Some(address) => address.to_canonical().is_loopback().then_some(name),
            None => (name == "localhost").then_some("127.0.0.1"),
        };
        match (&*scheme, loopback) {
            ("http", None) => Err("beyond loopback, http would expose the token; use https"),
            ("http", Some(address)) => Ok(Self::Loopback(format!("{address}:{port}"))),
            ("tcp", Some(address)) if !has_ca_file => {
                Ok(Self::Loopback(format!("{address}:{port}")))
            }
            ("tcp" | "https", _) => Ok(Self::Tls(format!("{name}:{port}"))),
            _ => Err(FORMS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls() {
        let (plain, tls) = (|it: &str| Host::Loopback(it.into()), |it: &str| Host::Tls(it.into()));
        for (text, host) in [
            ("HTTP://LocalHost:70/", plain("127.0.0.1:70")),
            ("[::1]:70", plain("[::1]:70")),
            ("https://127.0.0.1:70", tls("127.0.0.1:70")),
            ("https://mvm.invalid", tls("mvm.invalid:443")),
            ("tcp://192.0.2.1:70", tls("192.0.2.1:70")),
            ("127.0.0.1.invalid:70", tls("127.0.0.1.invalid:70")),
            ("unix:///run/Mvm.sock", Host::Unix("/run/Mvm.sock".into())),
        ] {
            assert_eq!(Host::parse(text, false), Ok(host));
        }
        assert_eq!(Host::parse("localhost:70", true), Ok(tls("localhost:70")));
        for text in [
            "http://192.0.2.1:70",
            "http://localhost.invalid:70",
            "https://me:secret@mvm.invalid",
            "https://mvm.invalid/v1",
            "ssh://mvm.invalid:22",
            "mvm.invalid",
            "::1:70",
            "unix://relative",
        ] {
            assert!(Host::parse(text, false).is_err(), "{text}");
        }
    }
}

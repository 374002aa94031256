//! The rules for a request's `Host` header, from RFC 9112, section 3.2.
//!
//! If two programs on a request's way could read different hosts from it, one may apply its access
//! rules or its cache to the wrong site.

use std::net::Ipv6Addr;

use axum::http::{HeaderMap, Version, header};

/// Says why a request must get a 400, if it must. Only HTTP/1.1 must have `Host`.
pub fn check_host(version: Version, headers: &HeaderMap) -> Result<(), &'static str> {
    let mut values = headers.get_all(header::HOST).iter();
    match (values.next(), values.next()) {
        (None, _) if version != Version::HTTP_11 => Ok(()),
        (None, _) => Err("an HTTP/1.1 request needs a Host header"),
        (Some(_), Some(_)) => Err("the request has more than one Host header"),
        (Some(value), None) if value.to_str().is_ok_and(is_host_and_port) => Ok(()),
        (Some(_), None) => Err("the Host header is not a host with an optional port"),
    }
}

fn is_host_and_port(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => text,
    };
    // RFC 3986 also allows a comma, but that is how a proxy joins repeated headers.
    let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~%!$&'()*+;=".contains(&byte);
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.bytes().all(is_in_name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_with_an_optional_port() {
        for text in ["", "mvm", "A_b.example:80", "10.0.0.1:", "[::1]", "[::1]:80", "%2Frun%2Fs"] {
            assert!(is_host_and_port(text), "{text}");
        }
        for text in ["a b", "a,b", "user@a", "a/b", "a:http", "a:1:2", "::1", "[::1", "[a]"] {
            assert!(!is_host_and_port(text), "{text}");
        }
    }
}

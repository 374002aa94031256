//! What a proxy must change in the heads that pass through it.

use std::net::IpAddr;

use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Uri, Version, request, response};
use mvm_api::AddressRange;

use crate::router_protocol;

/// The headers that concern only one connection, and so are not passed on. `Transfer-Encoding` is not
/// among them: hyper frames the body anew, as that header says.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "upgrade",
    router_protocol::HEADER,
];

/// Removes the headers in which a proxy tells a server about the original request, unless `client`
/// is a proxy that is trusted. Servers base links, redirects and access rules on them.
pub fn drop_untrusted(headers: &mut HeaderMap, client: IpAddr, trusted: &[AddressRange]) {
    let is_trusted = trusted.iter().any(|range| range.contains(client));
    let is_dropped = |name: &&HeaderName| {
        // CGI and WSGI servers read `_` in a name as `-`. Proxies use only the spelling with `-`,
        // and pass the other on from their clients, so that one is never trusted.
        let plain = name.as_str().replace('_', "-");
        let is_forwarding =
            plain.starts_with("x-forwarded-") || ["forwarded", "x-real-ip"].contains(&&*plain);
        is_forwarding && (!is_trusted || plain != name.as_str())
    };
    let dropped: Vec<HeaderName> = headers.keys().filter(is_dropped).cloned().collect();
    for name in dropped {
        headers.remove(name);
    }
}

/// Rewrites a client's request head for the next server. The client has spoken `scheme`.
///
/// Returns `None` for a request that has no single valid `Host`, or that names no path, as `CONNECT`
/// does. The forwarding headers that `drop_untrusted` has left are kept.
pub fn to_server(head: &mut request::Parts, client: IpAddr, scheme: &'static str) -> Option<()> {
    crate::check_host(head.version, &head.headers).ok()?;
    let headers = &mut head.headers;
    strip(headers, true);
    // HTTP/2 may split the cookies over several headers, and HTTP/1.1 may not.
    if head.version == Version::HTTP_2 && headers.contains_key(header::COOKIE) {
        let cookies =
            Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
        headers.insert(header::COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..])).ok()?);
    }
    let authority =
        head.uri.authority().and_then(|it| it.as_str().rsplit('@').next()?.parse().ok());
    let host = authority.or_else(|| headers.get(header::HOST).cloned());
    let host = host.unwrap_or(HeaderValue::from_static("localhost"));
    headers.insert(header::HOST, host.clone());
    headers.entry("x-forwarded-host").or_insert(host);
    headers.entry("x-forwarded-proto").or_insert(HeaderValue::from_static(scheme));
    let own = client.to_canonical().to_string();
    let earlier = headers.get_all("x-forwarded-for").iter().map(HeaderValue::as_bytes);
    let chain = earlier.chain([own.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
    headers.insert("x-forwarded-for", HeaderValue::from_bytes(&chain).ok()?);
    (head.uri, head.version) = (Uri::from(head.uri.path_and_query()?.clone()), Version::HTTP_11);
    Some(())
}

/// Rewrites a server's response head for the client.
pub fn to_client(head: &mut response::Parts) {
    strip(&mut head.headers, head.status.is_informational());
    head.version = Version::HTTP_11;
}

/// Removes the hop-by-hop headers, and those that `Connection` lists. With `may_upgrade`, a request for
/// another protocol is kept.
fn strip(headers: &mut HeaderMap, may_upgrade: bool) {
    let listed = headers.get_all(header::CONNECTION).iter().flat_map(|value| value.to_str());
    let listed = listed.flat_map(|value| value.split(',')).flat_map(|name| name.trim().parse());
    let mut listed: Vec<HeaderName> = listed.collect();
    let upgrade = headers.get(header::UPGRADE).cloned();
    let upgrade = upgrade.filter(|_| may_upgrade && listed.contains(&header::UPGRADE));
    // No side may choose how the other frames a body.
    listed.retain(|name| {
        ![header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::HOST].contains(name)
    });
    for name in listed.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

#[cfg(test)]
mod tests {
    use axum::http::Request;

    use super::*;

    fn passed(target: &str, given: &[(&str, &str)]) -> Option<Vec<String>> {
        let request =
            given.iter().fold(Request::get(target), |it, &(name, value)| it.header(name, value));
        // This version may leave `Host` out.
        let (mut head, ()) = request.version(Version::HTTP_10).body(()).unwrap().into_parts();
        to_server(&mut head, "::ffff:10.0.0.2".parse().unwrap(), "http")?;
        let lines =
            head.headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()));
        let mut lines: Vec<String> = lines.chain([head.uri.to_string()]).collect();
        lines.sort();
        Some(lines)
    }

    #[test]
    fn only_what_concerns_the_guest_reaches_it() {
        let given = [
            ("Connection", "Secret, Transfer-Encoding"),
            ("Secret", "1"),
            ("Upgrade", "unasked"),
            ("Transfer-Encoding", "chunked"),
            ("Content-Length", "3"),
            ("Host", "other"),
            ("X-Forwarded-For", "10.0.0.1"),
            ("X-Forwarded-Proto", "https"),
        ];
        let expected = [
            "/a?b",
            "host: app",
            "transfer-encoding: chunked",
            "x-forwarded-for: 10.0.0.1, 10.0.0.2",
            "x-forwarded-host: app",
            "x-forwarded-proto: https",
        ];
        assert_eq!(passed("http://user@app/a?b", &given).unwrap(), expected);
        assert_eq!(passed("app:443", &[]), None);
    }

    #[test]
    fn only_a_trusted_proxy_describes_the_original_request() {
        let left = |trusted: &str| {
            let names = ["accept", "forwarded", "x-forwarded-port", "x-real-ip", "x_forwarded_for"];
            let value = HeaderValue::from_static("1");
            let mut headers: HeaderMap = names
                .map(|name| (HeaderName::from_static(name), value.clone()))
                .into_iter()
                .collect();
            let client = "::ffff:10.0.0.2".parse().unwrap();
            drop_untrusted(&mut headers, client, &[trusted.parse().unwrap()]);
            names.into_iter().filter(|&name| headers.contains_key(name)).collect::<Vec<_>>()
        };
        for other in ["10.0.0.3", "10.0.1.0/24", "::1"] {
            assert_eq!(left(other), ["accept"]);
        }
        for own in ["10.0.0.2", "10.9.9.9/8", "::ffff:10.0.0.2"] {
            assert_eq!(left(own), ["accept", "forwarded", "x-forwarded-port", "x-real-ip"]);
        }
    }

    #[test]
    fn an_upgrade_is_passed_on_however_it_is_spelled() {
        let lines = passed("/", &[("connection", "keep-alive, UPGRADE"), ("upgrade", "WebSocket")])
            .unwrap();
        assert_eq!(lines[1..4], ["connection: upgrade", "host: localhost", "upgrade: WebSocket"]);
    }
}

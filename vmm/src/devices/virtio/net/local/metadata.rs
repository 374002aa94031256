//! The metadata service's HTTP protocol, which is that of Firecracker's MMDS and of EC2's IMDS.
//!
//! The metadata is a JSON document, and a request's path selects a part of it. Metadata that is not
//! JSON is served whole, at `/`.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_HEAD: usize = 8 << 10;
const TOKEN_PATH: &str = "/latest/api/token";
const MAX_TOKEN_SECONDS: u64 = 6 * 3600;
/// Each header has Firecracker's name and EC2's.
const TOKEN: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const TOKEN_TTL: [&str; 2] =
    ["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];
const TEXT: &str = "Content-Type: text/plain\r\n";

/// Where and how a guest is served its metadata.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetadataService {
    pub address: Ipv4Addr,
    /// Whether a read needs a token, as in version 2 of the protocol.
    pub needs_token: bool,
    /// Whether the `Accept` header is ignored, as on EC2.
    pub is_always_text: bool,
}

/// A VM's metadata and the key of its tokens, which all its network devices share. No snapshot holds
/// either, so a parent's tokens are of no use in a clone.
#[derive(Clone, Default)]
pub(in crate::devices) struct MetadataStore(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    /// Made for the first token, with the time from which tokens count their expiry.
    key: Option<([u8; 32], Instant)>,
}

struct Response {
    status: &'static str,
    /// Whole header lines.
    headers: String,
    body: Vec<u8>,
}

impl MetadataService {
    pub const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

    /// The bytes of the response to `request`, or `None` if its head is not whole yet.
    pub(super) fn answer(&self, store: &MetadataStore, request: &[u8]) -> Option<Vec<u8>> {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Request::new(&mut headers);
        let Response { status, headers, body } = match head.parse(request) {
            Ok(parsed) if parsed.is_complete() => self.respond(&mut store.0.lock(), &head),
            Ok(_) if request.len() < MAX_HEAD => return None,
            _ => text("400 Bad Request", "the request is malformed, or its head is over 8 KiB"),
        };
        let len = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n"
        );
        Some([head.into_bytes(), body].concat())
    }

    fn respond(&self, contents: &mut Contents, request: &httparse::Request) -> Response {
        let segments = request.path.unwrap_or_default().split('/').filter(|it| !it.is_empty());
        let path: String = segments.flat_map(|segment| ["/", segment]).collect();
        let path = percent_decode_str(&path).decode_utf8_lossy();
        let has_token = || header(request, &TOKEN).is_some_and(|(_, it)| contents.accepts(it));
        match request.method {
            Some("GET") if self.needs_token && !has_token() => text(
                "401 Unauthorized",
                "give a valid token from PUT /latest/api/token in the header X-metadata-token",
            ),
            Some("GET") => {
                let wants_json = header(request, &["Accept"])
                    .is_some_and(|(_, it)| it.eq_ignore_ascii_case("application/json"));
                read(&contents.bytes, &path, wants_json && !self.is_always_text)
            }
            Some("PUT") if path == TOKEN_PATH => give_token(contents, request),
            Some("PUT") => not_found(),
            _ => Response {
                headers: format!("{TEXT}Allow: GET, PUT\r\n"),
                ..text("405 Method Not Allowed", "use GET or PUT")
            },
        }
    }
}

impl MetadataStore {
    /// Replaces the metadata. Tokens stay valid.
    pub fn set(&self, bytes: Vec<u8>) {
        self.0.lock().bytes = bytes;
    }

    /// Replaces the metadata, and makes all tokens invalid.
    pub fn reset(&self, bytes: Vec<u8>) {
        *self.0.lock() = Contents { bytes, key: None };
    }
}

impl Contents {
    /// A token is its expiry and a keyed hash of that, so the VMM need not remember any.
    fn new_token(&mut self, lifetime: Duration) -> Option<String> {
        if self.key.is_none() {
            let mut key = [0; 32];
            self.key = getrandom::fill(&mut key).ok().map(|()| (key, Instant::now()));
        }
        let (key, epoch) = self.key?;
        let expiry = (epoch.elapsed() + lifetime).as_millis().to_string();
        Some(format!("{expiry}.{}", blake3::keyed_hash(&key, expiry.as_bytes())))
    }

    fn accepts(&self, token: &str) -> bool {
        let check = || {
            let ((key, epoch), (expiry, hash)) = (self.key?, token.split_once('.')?);
            // Hashes are compared in constant time.
            let is_own =
                blake3::keyed_hash(&key, expiry.as_bytes()) == hash.parse::<blake3::Hash>().ok()?;
            Some(is_own && epoch.elapsed().as_millis() < expiry.parse().ok()?)
        };
        check() == Some(true)
    }
}

fn give_token(contents: &mut Contents, request: &httparse::Request) -> Response {
    // A proxy in the guest adds this header, and must not fetch tokens for its clients.
    if header(request, &["X-Forwarded-For"]).is_some() {
        return text("400 Bad Request", "a request for a token must not have X-Forwarded-For");
    }
    let ttl = header(request, &TOKEN_TTL).and_then(|(name, it)| Some((name, it.parse().ok()?)));
    let Some((name, seconds @ 1..=MAX_TOKEN_SECONDS)) = ttl else {
        let problem = format!("give {} from 1 to {MAX_TOKEN_SECONDS}", TOKEN_TTL[0]);
        return text("400 Bad Request", problem);
    };
    match contents.new_token(Duration::from_secs(seconds)) {
        Some(token) => {
            Response { headers: format!("{TEXT}{name}: {seconds}\r\n"), ..text("200 OK", token) }
        }
        None => text("500 Internal Server Error", "the host has no random bytes"),
    }
}

/// Looks up `path`, which is a JSON pointer. As text, an object lists its keys, and those of further
/// objects end in a slash.
fn read(metadata: &[u8], path: &str, as_json: bool) -> Response {
    let json = metadata.strip_prefix("\u{feff}".as_bytes()).unwrap_or(metadata);
    let Ok(document) = serde_json::from_slice::<Value>(json) else {
        return if path.is_empty() { text("200 OK", metadata) } else { not_found() };
    };
    match document.pointer(path) {
        None => not_found(),
        Some(value) if as_json => Response {
            headers: "Content-Type: application/json\r\n".to_owned(),
            ..text("200 OK", value.to_string())
        },
        Some(Value::String(value)) => text("200 OK", value.as_str()),
        Some(Value::Object(fields)) => {
            let line = |(key, value): (&String, &Value)| match value.is_object() {
                true => format!("{key}/"),
                false => key.clone(),
            };
            text("200 OK", Vec::from_iter(fields.iter().map(line)).join("\n"))
        }
        Some(_) => text(
            "501 Not Implemented",
            "only strings and objects can be read as text; send Accept: application/json",
        ),
    }
}

/// The name and the value of the first header that has one of `names`.
fn header<'a>(request: &httparse::Request<'_, 'a>, names: &[&str]) -> Option<(&'a str, &'a str)> {
    let is_named = |name: &str| names.iter().any(|own| own.eq_ignore_ascii_case(name));
    let found = request.headers.iter().find(|header| is_named(header.name))?;
    Some((found.name, str::from_utf8(found.value).unwrap_or_default().trim()))
}

fn text(status: &'static str, body: impl Into<Vec<u8>>) -> Response {
    Response { status, headers: TEXT.to_owned(), body: body.into() }
}

fn not_found() -> Response {
    text("404 Not Found", "the metadata has nothing at that path")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCUMENT: &str = r#"{"app": {"key": "secret", "more": {}}, "count": 3}"#;

    /// The status and the body of the answer to a request, whose lines are separated by semicolons.
    fn ask(store: &MetadataStore, needs_token: bool, request: &str) -> (u16, String) {
        let address = MetadataService::DEFAULT_ADDRESS;
        let service = MetadataService { address, needs_token, is_always_text: false };
        let (first, headers) = request.split_once(';').unwrap_or((request, "Host: x"));
        let request = format!("{first} HTTP/1.1\r\n{}\r\n\r\n", headers.replace(';', "\r\n"));
        assert_eq!(service.answer(store, &request.as_bytes()[..request.len() - 2]), None);
        let response =
            String::from_utf8(service.answer(store, request.as_bytes()).unwrap()).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[test]
    fn a_path_selects_a_part_of_the_document_as_text_or_as_json() {
        let store = MetadataStore::default();
        for prefix in ["", "\u{feff}"] {
            store.set(format!("{prefix}{DOCUMENT}\r\n").into());
            for (request, body) in [
                ("GET /", "app/\ncount"),
                ("GET //app/", "key\nmore/"),
                ("GET /app/key", "secret"),
                ("GET /app/key;accept: application/json", "\"secret\""),
                ("GET /count;Accept: application/json", "3"),
            ] {
                assert_eq!(ask(&store, false, request), (200, body.to_owned()), "{request}");
            }
        }
        for (request, status) in
            [("GET /count", 501), ("GET /x", 404), ("PUT /app", 404), ("POST /", 405)]
        {
            assert_eq!(ask(&store, false, request).0, status, "{request}");
        }
        store.set("A=1\n".into());
        assert_eq!(ask(&store, false, "GET /"), (200, "A=1\n".to_owned()));
    }

    #[test]
    fn version_2_takes_only_its_own_tokens_until_they_expire() {
        let store = MetadataStore::default();
        store.set(DOCUMENT.into());
        let put = |headers: &str| ask(&store, true, &format!("PUT /latest/api/token;{headers}"));
        let get =
            |name: &str, token: &str| ask(&store, true, &format!("GET /app/key;{name}: {token}")).0;
        let (_, token) = put("x-aws-ec2-metadata-token-ttl-seconds: 21600");
        assert_eq!(TOKEN.map(|name| get(name, &token)), [200; 2]);
        let expired = store.0.lock().new_token(Duration::ZERO).unwrap();
        for wrong in ["", &format!("9{token}"), &token[..token.len() - 1], &expired] {
            assert_eq!(get(TOKEN[0], wrong), 401, "{wrong}");
        }
        for ttl in ["0", "21601", "-1", "", "9;X-Forwarded-For: 10.0.0.1"] {
            assert_eq!(put(&format!("X-metadata-token-ttl-seconds: {ttl}")).0, 400, "{ttl}");
        }
        store.set(DOCUMENT.into());
        assert_eq!(get(TOKEN[0], &token), 200);
        store.reset(DOCUMENT.into());
        assert_eq!(get(TOKEN[0], &token), 401);
    }
}

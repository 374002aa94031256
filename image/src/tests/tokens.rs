//! What `docker-registry` does not do by itself and public registries do: bearer tokens, redirects
//! and broken connections. A stand-in on loopback serves an OCI layout.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use mvm_api::Credentials;
use mvm_api::ErrorCode;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::support::*;
use crate::Source;

/// A JSON web token, which the client looks into for its expiry.
const TOKEN: &str = "eyJhbGciOiJSUzI1NiIsInR5cCI6IkpXVCJ9.eyJleHAiOjk5OTk5OTk5OTl9.c2ln";
/// `user:secret`.
const LOGIN: &str = "Basic dXNlcjpzZWNyZXQ=";

/// Serves a new image under every name, and returns the host. The name `cut` loses each blob's end.
fn serve(fixture: &Fixture) -> String {
    serve_with(fixture, |_, reply| reply)
}

/// `spoil` is given each request and the right reply, and returns what is sent.
fn serve_with(
    fixture: &Fixture,
    mut spoil: impl FnMut(&str, Vec<u8>) -> Vec<u8> + Send + 'static,
) -> String {
    let mut layout = Layout::new(fixture.path("oci"));
    let image = layout.image(&[tar([file("a", noise("a", MIB))])], Compression::Gzip, config());
    fs::copy(layout.path_of(&image), fixture.path("oci/blobs/latest")).unwrap();
    layout.tag("v1", image);
    let listener = fixture.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (host, blobs) = (listener.local_addr().unwrap().to_string(), fixture.path("oci/blobs"));
    let own = host.clone();
    fixture.runtime.spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let (mut reader, mut request) = (BufReader::new(&mut stream), String::new());
            while reader.read_line(&mut request).await.unwrap() > 2 {}
            // The client may have seen enough.
            let _ = stream.write_all(&spoil(&request, answer(&request, &own, &blobs))).await;
        }
    });
    host
}

fn reply(head: &str, body: &[u8]) -> Vec<u8> {
    let length = format!("Content-Length: {}\r\nConnection: close", body.len());
    [format!("HTTP/1.1 {head}\r\n{length}\r\n\r\n").as_bytes(), body].concat()
}

fn answer(request: &str, host: &str, blobs: &Path) -> Vec<u8> {
    let blob = |name: &str| reply("200 OK", &fs::read(blobs.join(name.replace(':', "/"))).unwrap());
    let path = request.split([' ', '?']).nth(1).unwrap();
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["token"] if request.contains(LOGIN) || request.contains("public") => {
            reply("200 OK", format!(r#"{{"token": "{TOKEN}"}}"#).as_bytes())
        }
        ["storage", "cut", digest] => blob(digest).into_iter().take(MIB / 2).collect(),
        ["storage", "ranged", digest] if request.contains("range: bytes=") => {
            let range = request.split("range: bytes=").nth(1).unwrap();
            let start: usize = range.split('-').next().unwrap().parse().unwrap();
            let whole = fs::read(blobs.join(digest.replace(':', "/"))).unwrap();
            reply("206 Partial Content", &whole[start..])
        }
        ["storage", _, digest] => blob(digest),
        _ if !request.contains(TOKEN) => {
            let challenge = format!(r#"Bearer realm="http://{host}/token",service="test""#);
            reply(&format!("401 Unauthorized\r\nWWW-Authenticate: {challenge}"), b"")
        }
        ["v2", _, "manifests", _] => blob("latest"),
        ["v2", name, "blobs", digest] => {
            reply(&format!("307 Temporary Redirect\r\nLocation: /storage/{name}/{digest}"), b"")
        }
        _ => reply("404 Not Found", b""),
    }
}

fn source(reference: String, password: Option<&str>) -> Source {
    let login = |password: &str| Credentials { username: "user".into(), password: password.into() };
    Source::Registry { reference: reference.parse().unwrap(), credentials: password.map(login) }
}

#[test]
fn a_token_is_fetched_with_or_without_credentials() {
    let fixture = Fixture::new();
    let host = serve(&fixture);
    let id = Fixture::new().import(fixture.path("oci")).id;
    let private = |password| source(format!("{host}/private"), password);
    assert_fails(&fixture.refuse(private(None)), ErrorCode::RegistryFailed, "without credentials");
    assert_fails(
        &fixture.refuse(private(Some("wrong"))),
        ErrorCode::RegistryFailed,
        "credentials given",
    );
    for source in [private(Some("secret")), source(format!("{host}/public"), None)] {
        assert_eq!(fixture.try_import(source).unwrap().image.id, id);
    }
}

#[test]
fn a_download_that_breaks_off_is_blamed_on_the_registry() {
    let fixture = Fixture::new();
    let error = fixture.refuse(source(format!("{}/cut", serve(&fixture)), Some("secret")));
    assert_fails(&error, ErrorCode::RegistryFailed, "cannot fetch layer 1 of");
}

#[test]
fn a_manifest_other_than_the_pinned_one_is_refused() {
    let fixture = Fixture::new();
    let pinned = format!("{}/public@sha256:{}", serve(&fixture), "0".repeat(64));
    assert_fails(
        &fixture.refuse(source(pinned, None)),
        ErrorCode::BadImage,
        "is damaged: its digest is",
    );
}

#[test]
fn a_pull_outlasts_a_rate_limit_a_failure_and_a_dropped_connection_at_each_step() {
    let fixture = Fixture::new();
    let faults =
        [reply("429 Too Many Requests", b""), reply("502 Bad Gateway", b"<html>"), Vec::new()];
    let left = ["/token", "/manifests/", "/storage/"].map(|step| (step, faults.to_vec()));
    let left = Arc::new(Mutex::new(left));
    let shared = left.clone();
    let host = serve_with(&fixture, move |request, right| {
        // The manifest's faults wait for a token, and so come after the token service's.
        let is_due =
            |step| request.contains(step) && (step != "/manifests/" || request.contains(TOKEN));
        let mut left = shared.lock();
        left.iter_mut().find(|it| is_due(it.0)).and_then(|it| it.1.pop()).unwrap_or(right)
    });
    let pulled = fixture.try_import(source(format!("{host}/public"), None)).unwrap();
    assert_eq!(pulled.image.id, Fixture::new().import(fixture.path("oci")).id);
    assert!(left.lock().iter().all(|(_, faults)| faults.is_empty()));
}

#[test]
fn a_blob_that_breaks_off_again_and_again_is_resumed_with_or_without_ranges() {
    for name in ["ranged", "whole"] {
        let (fixture, mut cuts) = (Fixture::new(), 0);
        let host = serve_with(&fixture, move |request, mut right| {
            if request.contains("/storage/") {
                cuts += 1;
                // Without ranges, each reply has to get further than the one before.
                right.truncate(MIB / 8 * if name == "ranged" { 1 } else { cuts });
            }
            right
        });
        let pulled = fixture.try_import(source(format!("{host}/{name}"), Some("secret"))).unwrap();
        assert_eq!(pulled.image.id, Fixture::new().import(fixture.path("oci")).id);
    }
}

#[test]
fn a_token_that_expires_during_a_pull_is_replaced() {
    let (fixture, mut is_expired) = (Fixture::new(), false);
    let host = serve_with(&fixture, move |request, right| {
        is_expired = request.contains("/manifests/") || is_expired && !request.contains("/token");
        if !is_expired || !request.contains("/blobs/") {
            return right;
        }
        let host = request.split("host: ").nth(1).unwrap().lines().next().unwrap();
        reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{host}/token\""), b"")
    });
    fixture.try_import(source(format!("{host}/public"), None)).unwrap();
}

#[test]
fn a_long_rate_limit_at_the_token_service_is_named_at_once() {
    let fixture = Fixture::new();
    let host = serve_with(&fixture, |request, right| match request.contains("/token") {
        true => reply("429 Too Many Requests\r\nRetry-After: 21600", b""),
        false => right,
    });
    let error = fixture.refuse(source(format!("{host}/public"), None));
    assert_fails(&error, ErrorCode::RegistryFailed, "the registry's rate limit was reached");
}

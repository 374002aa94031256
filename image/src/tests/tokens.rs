//! What `docker-registry` does not do by itself and public registries do: bearer tokens, redirects
//! and broken connections. A stand-in on loopback serves an OCI layout.

use std::fs;
use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::support::*;
use crate::{Blame, Credentials, Source};

/// A JSON web token, which the client looks into for its expiry.
const TOKEN: &str = "eyJhbGciOiJSUzI1NiIsInR5cCI6IkpXVCJ9.eyJleHAiOjk5OTk5OTk5OTl9.c2ln";
/// `user:secret`.
const LOGIN: &str = "Basic dXNlcjpzZWNyZXQ=";

/// Serves a new image under every name, and returns the host. The name `cut` loses each blob's end.
fn serve(bench: &Bench) -> String {
    let mut layout = Layout::new(bench.path("oci"));
    let image = layout.image(&[tar([file("a", noise("a", MIB))])], Compression::Gzip, config());
    fs::copy(layout.path_of(&image), bench.path("oci/blobs/latest")).unwrap();
    layout.tag("v1", image);
    let listener = bench.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (host, blobs) = (listener.local_addr().unwrap().to_string(), bench.path("oci/blobs"));
    let own = host.clone();
    bench.runtime.spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let (mut reader, mut request) = (BufReader::new(&mut stream), String::new());
            while reader.read_line(&mut request).await.unwrap() > 2 {}
            // The client may have seen enough.
            let _ = stream.write_all(&answer(&request, &own, &blobs)).await;
        }
    });
    host
}

fn answer(request: &str, host: &str, blobs: &Path) -> Vec<u8> {
    let reply = |head: &str, body: &[u8]| {
        let length = format!("Content-Length: {}\r\nConnection: close", body.len());
        [format!("HTTP/1.1 {head}\r\n{length}\r\n\r\n").as_bytes(), body].concat()
    };
    let blob = |name: &str| reply("200 OK", &fs::read(blobs.join(name.replace(':', "/"))).unwrap());
    let path = request.split([' ', '?']).nth(1).unwrap();
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["token"] if request.contains(LOGIN) || request.contains("public") => {
            reply("200 OK", format!(r#"{{"token": "{TOKEN}"}}"#).as_bytes())
        }
        ["storage", "cut", digest] => blob(digest).into_iter().take(MIB / 2).collect(),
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
    let bench = Bench::new();
    let host = serve(&bench);
    let id = Bench::new().import(bench.path("oci")).id;
    let private = |password| source(format!("{host}/private"), password);
    assert_fails(&bench.refuse(private(None)), Blame::Registry, "without credentials");
    assert_fails(&bench.refuse(private(Some("wrong"))), Blame::Registry, "credentials given");
    for source in [private(Some("secret")), source(format!("{host}/public"), None)] {
        assert_eq!(bench.try_import(source).unwrap().image.id, id);
    }
}

#[test]
fn a_download_that_breaks_off_is_blamed_on_the_registry() {
    let bench = Bench::new();
    let error = bench.refuse(source(format!("{}/cut", serve(&bench)), Some("secret")));
    assert_fails(&error, Blame::Registry, "cannot fetch layer 1 of");
}

#[test]
fn a_manifest_other_than_the_pinned_one_is_refused() {
    let bench = Bench::new();
    let pinned = format!("{}/public@sha256:{}", serve(&bench), "0".repeat(64));
    assert_fails(&bench.refuse(source(pinned, None)), Blame::Input, "is damaged: its digest is");
}

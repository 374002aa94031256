//! Who may call the API over TCP.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;

use super::HEALTH;
use crate::error::{Error, Result};

const MIN_LEN: usize = 16;

/// A file with a token on each line. It is read for each request, so a change needs no restart.
pub(crate) struct Tokens(PathBuf);

impl Tokens {
    pub fn open(file: PathBuf) -> Result<Self> {
        let tokens = Self(file);
        tokens.read().map(|_| tokens)
    }

    /// Returns the hash of each token, since hashes compare in constant time.
    fn read(&self) -> Result<Vec<blake3::Hash>> {
        let hashes = parse(
            &mvm_files::read_text(&self.0).map_err(mvm_runtime::Error::file("read", &self.0))?,
        );
        hashes.map_err(|problem| Error::Invalid(format!("{}: {problem}", self.0.display())))
    }

    fn admit(&self, header: &HeaderValue) -> Option<()> {
        let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
        let known = self.read().inspect_err(|error| tracing::error!("no token is valid: {error}"));
        let is_known = known.ok()?.contains(&blake3::hash(token.trim().as_bytes()));
        (is_known && scheme.eq_ignore_ascii_case("bearer")).then_some(())
    }
}

fn parse(text: &str) -> Result<Vec<blake3::Hash>, String> {
    let is_code = |word: &&str| !word.starts_with('#');
    let words = text.lines().map(|line| line.split_whitespace().take_while(is_code).collect());
    let hash = |(number, words): (usize, Vec<&str>)| {
        let token = words.join(" ");
        if token.len() < MIN_LEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(
                "line {number}: a token is {MIN_LEN} or more ASCII characters, with no space"
            ));
        }
        Ok(blake3::hash(token.as_bytes()))
    };
    let tokens = (1..).zip(words).filter(|(_, words): &(_, Vec<_>)| !words.is_empty());
    let hashes = tokens.map(hash).collect::<Result<Vec<_>, _>>()?;
    Some(hashes).filter(|all| !all.is_empty()).ok_or("it holds no token".to_owned())
}

/// The middleware that refuses a call without a valid token.
pub(super) async fn check(
    State(tokens): State<Arc<Tokens>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if request.uri().path() != HEALTH {
        let header = request.headers().get(AUTHORIZATION);
        header.and_then(|header| tokens.admit(header)).ok_or(Error::Unauthorized)?;
    }
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_file_gives_the_same_tokens() {
        let expected = [blake3::hash(b"0123456789abcdef")];
        for text in [
            "0123456789abcdef",
            "0123456789abcdef # for CI",
            "# for the build farm\r\n\r\n 0123456789abcdef\t\r\n",
        ] {
            assert_eq!(parse(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_weak_token_is_refused_by_its_line_and_not_quoted() {
        for token in ["hunter2", "hunter2 hunter2 hunter2", "hunter2hunter2hunter\u{e9}"] {
            let problem = parse(&format!("0123456789abcdef\n{token}")).unwrap_err();
            assert!(problem.starts_with("line 2: ") && !problem.contains("hunter"), "{problem}");
        }
        assert_eq!(parse("# none\n").unwrap_err(), "it holds no token");
    }
}

//! A file of the tokens that clients may present.

use std::path::PathBuf;

const MIN_LEN: usize = 16;

/// Why a file of tokens cannot be used. The message names the file, and quotes no token.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TokensError(String);

/// A file with a token on each line. It is read for each request, so a change needs no restart.
pub struct Tokens(PathBuf);

impl Tokens {
    pub fn open(file: PathBuf) -> Result<Self, TokensError> {
        let tokens = Self(file);
        tokens.read().map(|_| tokens)
    }

    /// Returns the hash of `token` if the file has it. The hash can stand for the client in records.
    pub fn admit(&self, token: &str) -> Option<blake3::Hash> {
        let known = self.read().inspect_err(|error| tracing::error!("no token is valid: {error}"));
        let hash = blake3::hash(token.trim().as_bytes());
        known.ok()?.contains(&hash).then_some(hash)
    }

    /// Returns the hash of each token, since hashes compare in constant time.
    fn read(&self) -> Result<Vec<blake3::Hash>, TokensError> {
        let path = self.0.display();
        let text = mvm_files::read_text(&self.0);
        let text = text.map_err(|cause| TokensError(format!("cannot read {path}: {cause}")))?;
        parse(&text).map_err(|problem| TokensError(format!("{path}: {problem}")))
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

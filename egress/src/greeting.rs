//! Finds the server's name in the first bytes of a connection. rustls cannot do that, since it rejects
//! the greetings of clients that it could not serve, such as BusyBox.

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::domain::HostName;

const HANDSHAKE_RECORD: u8 = 0x16;
const SERVER_NAME_EXTENSION: [u8; 2] = [0, 0];
const MAX_GREETING: usize = 64 << 10;

/// What a connection's first bytes show.
pub(crate) enum Greeting {
    Tls(HostName),
    /// It may be plain HTTP, whose requests each name their server.
    NoTls,
}

impl Greeting {
    /// Reads into `seen` until the greeting is known. Returns `None` if it names no server.
    pub async fn read(guest: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> Option<Self> {
        // A ClientHello can span records.
        let (mut handshake, mut parsed) = (Vec::<u8>::new(), 0);
        while seen.len() < MAX_GREETING && guest.read_buf(seen).await.ok()? > 0 {
            if seen[0] != HANDSHAKE_RECORD {
                return Some(Self::NoTls);
            }
            while let [HANDSHAKE_RECORD, _, _, rest @ ..] = &seen[parsed..]
                && let Some((fragment, _)) = vector(rest, 2)
            {
                handshake.extend(fragment);
                parsed += 5 + fragment.len();
            }
            if let Some((hello, _)) = handshake.get(1..).and_then(|message| vector(message, 3)) {
                return server_name(hello).map(Self::Tls);
            }
        }
        None
    }
}

/// Splits off a vector whose length comes first, in `width` bytes.
fn vector(bytes: &[u8], width: usize) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_at_checked(width)?;
    rest.split_at_checked(len.iter().fold(0, |len, &byte| len << 8 | usize::from(byte)))
}

/// Reads a ClientHello, as RFC 8446 and RFC 6066 define it. One with two names has none, since a server
/// might heed either.
fn server_name(hello: &[u8]) -> Option<HostName> {
    let after_random = hello.get(34..)?;
    let (_session, rest) = vector(after_random, 1)?;
    let (_ciphers, rest) = vector(rest, 2)?;
    let (_compression, rest) = vector(rest, 1)?;
    let (mut extensions, _) = vector(rest, 2)?;
    let mut lists = Vec::new();
    while let Some((kind, rest)) = extensions.split_first_chunk() {
        let (content, rest) = vector(rest, 2)?;
        lists.extend((*kind == SERVER_NAME_EXTENSION).then_some(content));
        extensions = rest;
    }
    let [list] = lists[..] else { return None };
    let ([0, entry @ ..], []) = vector(list, 2)? else { return None };
    let (name, []) = vector(entry, 2)? else { return None };
    HostName::parse(str::from_utf8(name).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sized(bytes: &[u8]) -> Vec<u8> {
        [&u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
    }

    /// A ClientHello with no other extensions than its names, like BusyBox's, in records of `size` bytes.
    async fn name_in(names: &[&str], size: usize) -> Option<String> {
        let list = |name: &str| sized(&[vec![0], sized(name.as_bytes())].concat());
        let extensions = names.iter().flat_map(|name| [vec![0, 0], sized(&list(name))].concat());
        let start = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0, 0x9c, 1, 0]].concat();
        let hello = [vec![1, 0], sized(&[start, sized(&Vec::from_iter(extensions))].concat())];
        let record = |part: &[u8]| [vec![0x16, 3, 1], sized(part)].concat();
        let bytes = Vec::from_iter(hello.concat().chunks(size).flat_map(record));
        let (first, second) = bytes.split_at(bytes.len() / 2);
        match Greeting::read(&mut first.chain(second), &mut Vec::new()).await? {
            Greeting::Tls(name) => Some(name.to_string()),
            Greeting::NoTls => panic!("it is TLS"),
        }
    }

    #[tokio::test]
    async fn a_greeting_must_name_one_server() {
        for size in [1, 30, 1000] {
            assert_eq!(name_in(&["A.example"], size).await.unwrap(), "a.example");
            assert_eq!(name_in(&["a.example", "b.example"], size).await, None);
            assert_eq!(name_in(&[], size).await, None);
        }
    }
}

//! RESP 2, as far as a server needs it: commands are arrays of byte strings. Sizes are checked before
//! memory is allocated.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

const MAX_WORDS: usize = 8;
const MAX_LINE: u64 = 16;

/// Reads one command, whose words have up to `max_word` bytes. Returns `None` if the stream ends before it.
pub(crate) async fn read_command(
    stream: &mut (impl AsyncBufRead + Unpin),
    max_word: usize,
) -> io::Result<Option<Vec<Vec<u8>>>> {
    if stream.fill_buf().await?.is_empty() {
        return Ok(None);
    }
    let mut words = Vec::new();
    for _ in 0..read_length(stream, '*', MAX_WORDS).await? {
        let len = read_length(stream, '$', max_word).await?;
        let mut word = vec![0; len + 2];
        stream.read_exact(&mut word).await?;
        word.truncate(len);
        words.push(word);
    }
    Ok(Some(words))
}

async fn read_length(
    stream: &mut (impl AsyncBufRead + Unpin),
    kind: char,
    most: usize,
) -> io::Result<usize> {
    let mut line = String::new();
    stream.take(MAX_LINE).read_line(&mut line).await?;
    let length = line.strip_prefix(kind).and_then(|it| it.strip_suffix("\r\n")?.parse().ok());
    length.filter(|&it| it <= most).ok_or_else(|| {
        let problem = format!("expected {kind} and a length of up to {most}");
        io::Error::new(ErrorKind::InvalidData, problem)
    })
}

pub(crate) fn status(text: &str) -> Vec<u8> {
    format!("+{text}\r\n").into()
}

/// `text` starts with the error's code, and has no line break.
pub(crate) fn error(text: &str) -> Vec<u8> {
    format!("-{text}\r\n").into()
}

pub(crate) fn bytes(value: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}

pub(crate) fn nil() -> Vec<u8> {
    b"$-1\r\n".to_vec()
}

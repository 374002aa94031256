//! The frames that carry a command's input, output and signals on one connection, for `exec`, `cp`
//! and a foreground `run`. `docs/reference/api.md` describes them for other clients.
//!
//! A frame is a kind byte, a little-endian `u32` length, and that many bytes.

use std::io::{self, ErrorKind, Read, Write};

use serde::{Deserialize, Serialize};

/// The most bytes that one frame can carry.
pub const MAX_DATA: usize = 64 << 10;
/// How many `Input` frames may be unacknowledged by `InputTaken`. A sender that stays within this
/// window never blocks, so its signals arrive even if the command reads no input.
pub const INPUT_WINDOW: usize = 4;

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// One message in a command's stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// Bytes for the command's standard input. An empty frame ends the input.
    Input(Vec<u8>),
    /// Bytes from the command's standard output, or from its terminal.
    Output(Vec<u8>),
    /// Bytes from the command's standard error.
    Error(Vec<u8>),
    /// The last frame. `message` is empty if `status` is the command's own. Otherwise it says what
    /// went wrong, such as a timeout.
    Exit { status: u8, message: String },
    /// The number of a signal to send to the command.
    Signal(u8),
    /// A new size for the command's terminal.
    Resize(WindowSize),
    /// Acknowledges one `Input` frame.
    InputTaken,
}

impl Frame {
    /// Writes the frame with a single `write_all`.
    pub fn write_to(&self, mut target: impl Write) -> io::Result<()> {
        let (kind, head, tail): (u8, Vec<u8>, &[u8]) = match self {
            Self::Input(bytes) => (0, Vec::new(), bytes),
            Self::Output(bytes) => (1, Vec::new(), bytes),
            Self::Error(bytes) => (2, Vec::new(), bytes),
            Self::Exit { status, message } => {
                (3, vec![*status], &message.as_bytes()[..message.len().min(MAX_DATA - 1)])
            }
            Self::Signal(number) => (4, vec![*number], &[]),
            Self::Resize(size) => {
                (5, [size.rows, size.columns].map(u16::to_le_bytes).concat(), &[])
            }
            Self::InputTaken => (6, Vec::new(), &[]),
        };
        let len = (head.len() + tail.len()).to_le_bytes();
        target.write_all(&[&[kind], &len[..4], &head, tail].concat())
    }

    /// Reads one frame. The length is checked first, because the sender may be an untrusted guest.
    pub fn read_from(mut source: impl Read) -> io::Result<Self> {
        let malformed = || io::Error::new(ErrorKind::InvalidData, "a malformed frame");
        let mut header = [0; 5];
        source.read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= MAX_DATA);
        let mut data = vec![0; len.ok_or_else(malformed)?];
        source.read_exact(&mut data)?;
        Ok(match (kind, &data[..]) {
            (0, _) => Self::Input(data),
            (1, _) => Self::Output(data),
            (2, _) => Self::Error(data),
            (3, &[status, ref message @ ..]) => {
                Self::Exit { status, message: printable(&String::from_utf8_lossy(message)) }
            }
            (4, &[number]) => Self::Signal(number),
            (5, &[a, b, c, d]) => Self::Resize(WindowSize {
                rows: u16::from_le_bytes([a, b]),
                columns: u16::from_le_bytes([c, d]),
            }),
            (6, []) => Self::InputTaken,
            _ => return Err(malformed()),
        })
    }

    /// The `Exit` frame for an operation that is not a command, such as a copy: status 0, or status
    /// 1 with the error.
    pub fn outcome(result: io::Result<()>) -> Self {
        let message = result.err().map(|error| error.to_string());
        Self::Exit { status: message.is_some().into(), message: message.unwrap_or_default() }
    }
}

/// All that a command has printed, and how it ended.
#[derive(Debug)]
pub struct CommandOutput {
    pub status: u8,
    pub stdout: String,
    pub stderr: String,
    /// Why the command did not start, or was killed.
    pub error: Option<String>,
}

impl CommandOutput {
    /// The most output that is collected. More fails with `ErrorKind::FileTooLarge`.
    const LIMIT: usize = 16 << 20;

    /// Reads frames up to the `Exit` frame. Bytes that are not UTF-8 are replaced.
    pub fn collect(mut next: impl FnMut() -> io::Result<Frame>) -> io::Result<Self> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while stdout.len() + stderr.len() <= Self::LIMIT {
            match next()? {
                Frame::Output(bytes) => stdout.extend(bytes),
                Frame::Error(bytes) => stderr.extend(bytes),
                Frame::Exit { status, message } => {
                    let [stdout, stderr] =
                        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                    let error = Some(message).filter(|message| !message.is_empty());
                    return Ok(Self { status, stdout, stderr, error });
                }
                _ => {}
            }
        }
        let problem = format!(
            "the command printed more than the {} MiB that JSON may hold",
            Self::LIMIT >> 20
        );
        Err(io::Error::new(ErrorKind::FileTooLarge, problem))
    }
}

/// Makes untrusted text safe for an error message. The result is one line of limited length,
/// without control characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Adapts a connection to `Write`, by sending the bytes as frames that the second field constructs.
pub struct Writer<W>(pub W, pub fn(Vec<u8>) -> Frame);

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_DATA)];
        if !bytes.is_empty() {
            self.1(bytes.to_vec()).write_to(&mut self.0)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Adapts a connection to `Read`, by returning the data of its `Input` or `Output` frames. It
/// reports the end of the data only if the sender signals success, so truncated data is always an
/// error.
pub struct Reader<R> {
    source: Option<R>,
    pending: io::Cursor<Vec<u8>>,
}

impl<R> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source: Some(source), pending: io::Cursor::default() }
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.pending.read(buffer)?;
            let Some(source) = self.source.as_mut().filter(|_| len == 0 && !buffer.is_empty())
            else {
                return Ok(len);
            };
            match Frame::read_from(source)? {
                Frame::Input(data) if data.is_empty() => self.source = None,
                Frame::Exit { status: 0, .. } => self.source = None,
                Frame::Exit { status, message } if message.is_empty() => {
                    return Err(io::Error::other(format!("the command has exited with {status}")));
                }
                Frame::Exit { message, .. } => return Err(io::Error::other(message)),
                Frame::Input(data) | Frame::Output(data) => self.pending = io::Cursor::new(data),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(frames: &[Frame]) -> Vec<u8> {
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.write_to(&mut bytes).unwrap());
        bytes
    }

    #[test]
    fn frames_have_the_documented_bytes() {
        let resize = Frame::Resize(WindowSize { rows: 24, columns: 258 });
        let exit = Frame::Exit { status: 127, message: "no".to_owned() };
        for (frame, expected) in [
            (Frame::Input(Vec::new()), &b"\0\0\0\0\0"[..]),
            (Frame::Output(b"a".to_vec()), b"\x01\x01\0\0\0a"),
            (Frame::Error(b"b".to_vec()), b"\x02\x01\0\0\0b"),
            (exit, b"\x03\x03\0\0\0\x7fno"),
            (Frame::Signal(2), b"\x04\x01\0\0\0\x02"),
            (resize, b"\x05\x04\0\0\0\x18\0\x02\x01"),
            (Frame::InputTaken, b"\x06\0\0\0\0"),
        ] {
            assert_eq!(Frame::read_from(expected).unwrap(), frame);
            assert_eq!(bytes(&[frame]), expected);
        }
    }

    #[test]
    fn a_malformed_frame_is_refused_before_its_data() {
        for frame in [&b"\x01\xff\xff\xff\xff"[..], b"\x09\0\0\0\0", b"\x03\0\0\0\0"] {
            assert_eq!(Frame::read_from(frame).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }

    #[test]
    fn a_reader_fails_unless_the_sender_ends_well() {
        let read = |last: Option<Frame>| {
            let frames = Vec::from_iter([Frame::Output(b"abc".to_vec())].into_iter().chain(last));
            io::read_to_string(Reader::new(&bytes(&frames)[..]))
        };
        assert_eq!(read(Some(Frame::outcome(Ok(())))).unwrap(), "abc");
        let failure = Frame::outcome(Err(io::Error::other("disk\x1b[2J full")));
        assert_eq!(read(Some(failure)).unwrap_err().to_string(), "disk [2J full");
        assert_eq!(read(None).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}

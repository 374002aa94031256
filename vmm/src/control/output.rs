//! Copies the output of the guest's command from the agent's connection into the log.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;

use mvm_wire::stream::Frame;

use crate::devices::{Console, LogSource};

/// Appends the frames on `agent` to the log. It returns when the connection ends, or carries
/// anything but output.
pub(super) fn record(agent: &UnixStream, console: &Console) -> io::Result<()> {
    let mut frames = BufReader::new(agent);
    loop {
        // A full disk loses output. It must not stop the guest's command.
        match Frame::read_from(&mut frames)? {
            // The agent asks for this before it ends the VM.
            Frame::Output(bytes) if bytes.is_empty() => Frame::InputTaken.write_to(agent)?,
            Frame::Error(bytes) if bytes.is_empty() => {}
            Frame::Output(bytes) => drop(console.append(LogSource::Stdout, &bytes)),
            Frame::Error(bytes) => drop(console.append(LogSource::Stderr, &bytes)),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_in_the_log_once_it_is_acknowledged_and_another_frame_ends_the_recording() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let console = Console::new(log.reopen().unwrap(), None).unwrap();
        let (agent, host) = UnixStream::pair().unwrap();
        let recorder = std::thread::spawn(move || record(&host, &console));
        for frame in [Frame::Output(b"a".into()), Frame::Error(b"b".into()), Frame::Output(vec![])]
        {
            frame.write_to(&agent).unwrap();
        }
        assert_eq!(Frame::read_from(&agent).unwrap(), Frame::InputTaken);
        assert_eq!(std::fs::read(&log).unwrap(), b"ab");
        Frame::Signal(9).write_to(&agent).unwrap();
        assert_eq!(recorder.join().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

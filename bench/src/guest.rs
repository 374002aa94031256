//! The guest that a benchmark runs, and the request that the guest answers.
//!
//! The default guest is the witness: a tiny built-in kernel that fills a heap with known data, and
//! checks that data at each request.

use std::path::{self, Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use mvm_api::GuestRequest;
use regex::Regex;

use crate::args::{GuestArgs, RequestArgs};

const WITNESS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/witness"));
/// The guest address at which the witness's heap starts.
const HEAP_START: u64 = 16 << 20;
/// The guest address by which the witness's heap must end.
const HEAP_LIMIT: u64 = 3 << 30;

/// Where the guest comes from: a kernel to boot, or one of the user's snapshots.
pub enum Guest {
    Kernel(Kernel),
    /// The name of the snapshot's copy in the benchmark's private store.
    Snapshot(String),
}

/// A kernel, and all that is needed to boot it under mvm or Firecracker.
#[derive(Clone)]
pub struct Kernel {
    pub image: PathBuf,
    pub initrd: Option<PathBuf>,
    pub cmdline: String,
    pub ready_line: Regex,
    pub memory_bytes: u64,
    pub is_witness: bool,
}

/// A request for the guest. Unlike the API's `GuestRequest`, it holds a compiled pattern, because
/// the benchmark itself matches the console of a Firecracker guest while the clock runs.
pub enum Request {
    Console { send: String, expect: Regex },
    Http { port: u16, path: String },
    Command(Vec<String>),
}

impl Guest {
    pub fn kernel(&self) -> Option<&Kernel> {
        match self {
            Self::Kernel(kernel) => Some(kernel),
            Self::Snapshot(_) => None,
        }
    }

    pub fn is_witness(&self) -> bool {
        self.kernel().is_some_and(|kernel| kernel.is_witness)
    }
}

impl Kernel {
    /// Returns the user's kernel, or else writes the witness to `folder` and returns that.
    pub fn new(args: &GuestArgs, folder: &Path) -> Result<Self> {
        let (Some(image), Some(ready_line)) = (&args.kernel, &args.ready_line) else {
            return Self::witness(folder, args.memory, args.heap, args.hot);
        };
        Ok(Self {
            image: path::absolute(image)?,
            initrd: args.initrd.as_ref().map(path::absolute).transpose()?,
            cmdline: args.cmdline.clone().unwrap_or_default(),
            ready_line: ready_line.clone(),
            memory_bytes: args.memory,
            is_witness: false,
        })
    }

    /// Writes the witness to `folder`. It fills `heap` bytes, and a request touches `hot` of them.
    pub fn witness(folder: &Path, memory_bytes: u64, heap: u64, hot: u64) -> Result<Self> {
        let room = memory_bytes.min(HEAP_LIMIT).saturating_sub(HEAP_START);
        let [memory, room, heap, hot] = [memory_bytes, room, heap, hot].map(|bytes| bytes >> 20);
        ensure!(room > 0, "the witness needs more than {} MiB of memory", HEAP_START >> 20);
        ensure!(
            (1..=room).contains(&heap),
            "a witness with {memory} MiB of memory has room for a heap of 1 to {room} MiB, not {heap}"
        );
        ensure!(hot <= heap, "--hot is {hot} MiB, which is more than the heap's {heap}");
        let image = folder.join("witness");
        fs::write(&image, WITNESS).with_context(|| format!("cannot write {}", image.display()))?;
        Ok(Self {
            image,
            initrd: None,
            cmdline: format!("witness.heap={heap} witness.hot={hot}"),
            ready_line: Regex::new("^READY")?,
            memory_bytes,
            is_witness: true,
        })
    }
}

impl Request {
    pub fn new(args: &RequestArgs) -> Result<Self> {
        Ok(match args {
            RequestArgs { send: Some(send), expect: Some(expect), .. } => {
                Self::Console { send: send.clone(), expect: expect.clone() }
            }
            RequestArgs { http: Some((port, path)), .. } => {
                Self::Http { port: *port, path: path.clone() }
            }
            RequestArgs { command, .. } if !command.is_empty() => Self::Command(command.clone()),
            _ => Self::of_witness('r')?,
        })
    }

    /// Returns the request that makes the witness rewrite its whole heap.
    pub fn rewrite() -> Result<Self> {
        Self::of_witness('w')
    }

    pub fn to_api(&self) -> GuestRequest {
        match self {
            Self::Console { send, expect } => {
                GuestRequest::Console { send: send.clone(), expect: expect.to_string() }
            }
            Self::Http { port, path } => GuestRequest::Http { port: *port, path: path.clone() },
            Self::Command(command) => GuestRequest::Command(command.clone()),
        }
    }

    fn of_witness(command: char) -> Result<Self> {
        Ok(Self::Console { send: command.into(), expect: Regex::new("^(OK|BAD)")? })
    }
}

/// Fails if the witness reports wrong pages, since the time of a wrong answer means nothing.
pub fn check_witness(output: &str) -> Result<()> {
    let pages = output.lines().find_map(|line| line.strip_prefix("BAD "));
    ensure!(pages.is_none(), "the witness found {} wrong pages", pages.unwrap_or_default());
    Ok(())
}

impl fmt::Display for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(name) => write!(f, "snapshot {name}"),
            Self::Kernel(Kernel { image, cmdline, memory_bytes, .. }) => {
                // Reports get published, so they must not show a path.
                let name = image.file_name().unwrap_or_default().display();
                write!(f, "{name} in {} MiB", memory_bytes >> 20)?;
                if cmdline.is_empty() { Ok(()) } else { write!(f, " ({cmdline})") }
            }
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Console { send, .. } => write!(f, "`{send}` on the console"),
            Self::Http { port, path } => write!(f, "GET {path} on port {port}"),
            Self::Command(command) => write!(f, "the command `{}`", command.join(" ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::args::tests::parse;

    #[test]
    fn requests_take_the_shape_that_the_daemon_expects() {
        let body =
            |line| json!(Request::new(&parse(line).unwrap().common().request).unwrap().to_api());
        assert_eq!(body("pool"), json!({"console": {"send": "r", "expect": "^(OK|BAD)"}}));
        assert_eq!(
            body("pool --snapshot s --http 80/a"),
            json!({"http": {"port": 80, "path": "/a"}})
        );
        assert_eq!(body("pool --snapshot s -- ls -l"), json!({"command": ["ls", "-l"]}));
    }

    #[test]
    fn a_heap_must_fit_in_the_witness() {
        let folder = tempfile::tempdir().unwrap();
        let fits = |memory: u64, heap: u64, hot: u64| {
            Kernel::witness(folder.path(), memory << 20, heap << 20, hot << 20).is_ok()
        };
        assert!(fits(512, 496, 32) && fits(3072, 2560, 32));
        assert!(!fits(512, 497, 32) && !fits(8192, 4096, 32) && !fits(8, 4, 1));
        assert!(!fits(512, 0, 0) && !fits(512, 16, 32));
    }

    #[test]
    fn a_bad_answer_fails() {
        assert!(check_witness("OK 2\n").is_ok());
        let error = check_witness("noise\r\nBAD 17\r\n").unwrap_err();
        assert_eq!(error.to_string(), "the witness found 17 wrong pages");
    }
}

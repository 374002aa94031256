//! Lets a program ask for a snapshot or a fork of its own VM, by reading a named pipe.
//!
//! The read returns in the original and in each clone, with a line that says which it is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use mvm_wire::Channel;
use nix::sys::stat::Mode;
use parking_lot::{Condvar, Mutex};

use super::mailbox::{self, Generation};
use super::root;
use super::server::has_ended;
use crate::Context;
use crate::protocol::{GuestAction, Outcome};

/// How often a wish that no host listens to checks that it is still allowed.
const RECHECK: Duration = Duration::from_secs(1);

/// The connection on which the host waits for the next wish.
static LISTENER: Mutex<Option<Channel>> = Mutex::new(None);
static OFFERED: Condvar = Condvar::new();

/// Waits until the guest has an identity of its own. Gives that, if it is allowed the wish.
type Permit = fn(GuestAction) -> Option<Generation>;

struct Words {
    file: &'static str,
    flag: &'static str,
    original: &'static str,
    clone: &'static str,
}

fn words(wish: GuestAction) -> Words {
    match wish {
        GuestAction::Snapshot => Words {
            file: "snapshot",
            flag: "--guest-snapshot",
            original: "saved",
            clone: "restored",
        },
        GuestAction::Fork => {
            Words { file: "fork", flag: "--guest-forks", original: "parent", clone: "child" }
        }
    }
}

pub(super) fn start(permit: Permit) -> io::Result<()> {
    for wish in [GuestAction::Snapshot, GuestAction::Fork] {
        renew(wish)?;
        thread::Builder::new().spawn(move || {
            let Err(error) = serve(wish, permit);
            eprintln!("mvm-agent: {error}");
        })?;
    }
    Ok(())
}

pub(super) fn offer(host: Channel) {
    *LISTENER.lock() = Some(host);
    OFFERED.notify_all();
}

fn serve(wish: GuestAction, permit: Permit) -> io::Result<std::convert::Infallible> {
    loop {
        // This waits for a reader. The next one gets a pipe of its own.
        let pipe = File::options().write(true).open(root::own_file(words(wish).file));
        let mut pipe = pipe.context(format_args!("open the {} pipe", words(wish).file))?;
        renew(wish)?;
        // If the reader has gone, there is no one to tell.
        let _ = pipe.write_all(format!("{}\n", pass_on(wish, permit)).as_bytes());
    }
}

fn renew(wish: GuestAction) -> io::Result<()> {
    let path = root::own_file(words(wish).file);
    let staged = path.with_extension("new");
    let made = nix::unistd::mkfifo(&staged, Mode::from_bits_truncate(0o644));
    made.map_err(io::Error::from).and_then(|()| fs::rename(staged, path)).context("make a pipe")
}

fn pass_on(wish: GuestAction, permit: Permit) -> String {
    let words = words(wish);
    let (generation, host) = loop {
        let Some(generation) = permit(wish) else {
            return format!("error this VM was started without {}", words.flag);
        };
        let mut listener = LISTENER.lock();
        match listener.take().filter(|host| !has_ended(host.stream())) {
            Some(host) => break (generation, host),
            None => drop(OFFERED.wait_for(&mut listener, RECHECK)),
        }
    };
    let outcome = host.reply(&wish).and_then(|()| host.receive::<Outcome>());
    if mailbox::generation() != generation {
        permit(wish);
        return words.clone.to_owned();
    }
    match outcome {
        Ok(Ok(detail)) => format!("{} {detail}", words.original),
        Ok(Err(cause)) => format!("error {cause}"),
        Err(_) => "error the host did not say what came of it".to_owned(),
    }
}

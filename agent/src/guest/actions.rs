//! Lets a program in the guest request a snapshot or a fork of its own VM, by reading a named pipe.
//!
//! The read returns both in the original VM and in each clone. The line that it returns tells the
//! program which of the two it is in.

use std::fs::{self, File};
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use mvm_wire::Channel;
use nix::sys::stat::Mode;
use parking_lot::{Condvar, Mutex};

use super::mailbox::{self, Generation};
use super::server::is_closed;
use super::vm_files;
use crate::Context;
use crate::protocol::{GuestAction, Outcome};

/// How often a request that is waiting for the host checks that it is still allowed.
const PERMISSION_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The connection on which the host is waiting for the next action. Each action uses up one.
static HOST_CONNECTION: Mutex<Option<Channel>> = Mutex::new(None);
static HOST_CONNECTED: Condvar = Condvar::new();

/// Waits until the guest has its own identity, and returns its generation if the action is allowed.
type PermissionCheck = fn(GuestAction) -> Option<Generation>;

/// The strings that a program in the guest sees for one action.
struct ActionNames {
    /// The name of the pipe in `/run/mvm`.
    file: &'static str,
    /// The flag of `mvm` that allows the action.
    flag: &'static str,
    reply_in_original: &'static str,
    reply_in_clone: &'static str,
}

fn names(action: GuestAction) -> ActionNames {
    match action {
        GuestAction::Snapshot => ActionNames {
            file: "snapshot",
            flag: "--guest-snapshot",
            reply_in_original: "saved",
            reply_in_clone: "restored",
        },
        GuestAction::Fork => ActionNames {
            file: "fork",
            flag: "--guest-forks",
            reply_in_original: "parent",
            reply_in_clone: "child",
        },
    }
}

/// Creates the pipe for each action, and starts a thread that serves it.
pub(super) fn start(check_permission: PermissionCheck) -> io::Result<()> {
    for action in [GuestAction::Snapshot, GuestAction::Fork] {
        replace_pipe(action)?;
        thread::Builder::new().spawn(move || {
            let Err(error) = serve(action, check_permission);
            super::report(error);
        })?;
    }
    Ok(())
}

/// Stores the connection of a `NextAction` request, until a program asks for an action.
pub(super) fn set_host_connection(host: Channel) {
    *HOST_CONNECTION.lock() = Some(host);
    HOST_CONNECTED.notify_all();
}

/// Answers each reader of an action's pipe with one line, forever.
fn serve(
    action: GuestAction,
    check_permission: PermissionCheck,
) -> io::Result<std::convert::Infallible> {
    loop {
        // Opening blocks until there is a reader. The pipe is then replaced, so that the next
        // reader gets its own.
        let pipe = File::options().write(true).open(vm_files::shared(names(action).file));
        let mut pipe = pipe.context(format_args!("open the {} pipe", names(action).file))?;
        replace_pipe(action)?;
        // If the reader has gone, there is no one to tell.
        let _ =
            pipe.write_all(format!("{}\n", request_from_host(action, check_permission)).as_bytes());
    }
}

/// Atomically puts a new pipe at the action's path.
fn replace_pipe(action: GuestAction) -> io::Result<()> {
    let path = vm_files::shared(names(action).file);
    let staged = path.with_extension("new");
    let made = nix::unistd::mkfifo(&staged, Mode::from_bits_truncate(0o644));
    made.map_err(io::Error::from).and_then(|()| fs::rename(staged, path)).context("make a pipe")
}

/// Asks the host to perform the action, and returns the line for the program that asked.
fn request_from_host(action: GuestAction, check_permission: PermissionCheck) -> String {
    let names = names(action);
    let (generation, host) = loop {
        let Some(generation) = check_permission(action) else {
            return format!("error this VM was started without {}", names.flag);
        };
        let mut connection = HOST_CONNECTION.lock();
        match connection.take().filter(|host| !is_closed(host.stream())) {
            Some(host) => break (generation, host),
            None => drop(HOST_CONNECTED.wait_for(&mut connection, PERMISSION_RECHECK_INTERVAL)),
        }
    };
    let outcome = host.reply(&action).and_then(|()| host.receive::<Outcome>());
    if mailbox::generation() != generation {
        // This is a clone. The call is made only to wait until the clone has its identity.
        check_permission(action);
        return names.reply_in_clone.to_owned();
    }
    match outcome {
        Ok(Ok(detail)) => format!("{} {detail}", names.reply_in_original),
        Ok(Err(cause)) => format!("error {cause}"),
        Err(_) => "error the host did not say what came of it".to_owned(),
    }
}

//! `mvm-envd`: the server in a sandbox that E2B's SDKs call for commands and files, through `mvm e2b`.
//!
//! It is an ordinary process of the guest, so its commands go on across a sleep, a snapshot and a fork.
//! It is linked statically and needs nothing from the image. It takes its [`Settings`] from the VM's
//! metadata at each request, so a clone needs no further call before its first command.
//!
//! A template's snapshot holds the program, so later gateways must keep speaking to this version.

mod caller;
mod connect;
mod entry;
mod error;
mod filesystem;
mod metrics;
mod nonblocking;
mod process;
mod server;
mod settings;
mod setup;
mod transfer;
mod users;
mod volume;
mod watch;

use std::process::ExitCode;

pub use self::settings::{DEFAULT_USER, PORT, PROGRAM, Settings, TOKEN_HEADER, VOLUME_HEADER};

/// The argument that adds the default user to the image, if that lacks it.
pub const SET_UP: &str = "set-up";
/// The argument that does the same, and then starts the server in the background unless one is running.
/// The paths of any volumes follow it.
pub const START: &str = "start";
/// The argument that runs the next one as a script, in the shell that a sandbox's commands get.
pub const SHELL: &str = "shell";
/// The path that runs an empty command. A GET of it warms a guest, and needs no token.
pub const WARM_PATH: &str = "/warm";
const SERVE: &str = "serve";

/// Runs the program.
pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let result = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [SET_UP] => setup::prepare_image(),
        [START, ref volumes @ ..] => setup::prepare_image()
            .and_then(|()| setup::open_volumes(volumes))
            .and_then(|()| server::start_in_background()),
        [SERVE] => server::serve(),
        [SHELL, script] => Err(process::exec_shell(script)),
        _ => Err(std::io::Error::other("`mvm e2b` runs this program in its sandboxes")),
    };
    result.map_or_else(
        |error| {
            eprintln!("mvm-envd: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

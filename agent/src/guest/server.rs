//! Handles the host's requests, one for each connection.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mvm_wire::Channel;
use mvm_wire::stream::{self, Frame};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::route::Client;
use super::session::{self, Role};
use super::state::{GUEST, Guest};
use super::{actions, forward, freezer, health, hooks, layer, scrub, shutdown, trust};
use crate::archive;
use crate::protocol::{Exec, Probe, Request, VERSION};

/// How long an export waits for frozen processes to finish their system calls. The export fails
/// after that, because a write in progress would leave a file half written.
const EXPORT_FREEZE_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads one request from a connection, and handles it. An error is sent back as a refusal.
pub(super) fn handle_connection(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    let handled = match (host.receive(), GUEST.get()) {
        (Err(error), _) => Err(error.into()),
        (Ok(Request::NextAction), _) => return actions::set_host_connection(host),
        (Ok(Request::Boot(boot)), _) => Guest::boot(Some(boot)).and_then(|()| Ok(host.reply(&())?)),
        (Ok(Request::BootAgain), _) => Guest::boot(None).and_then(|()| Ok(host.reply(&())?)),
        (Ok(_), None) => Err(io::Error::other("the guest is still starting")),
        (Ok(Request::Identify(identity)), Some(guest)) => match guest.identify(&identity, &host) {
            Ok(()) if identity.records_output => return,
            other => other,
        },
        (Ok(request), Some(guest)) => guest.handle(request, &host),
    };
    // If the host has gone, there is no one to tell.
    let _ = handled.or_else(|error| host.refuse_without_kind(&error));
    // Other threads may still hold the connection.
    let _ = host.stream().shutdown(Shutdown::Both);
}

/// Whether the host has closed its end of the connection. A restore closes every saved connection.
pub(super) fn is_closed(connection: &UnixStream) -> bool {
    let hang_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    poll(&mut [PollFd::new(connection.as_fd(), hang_up)], PollTimeout::ZERO) == Ok(1)
}

impl Guest {
    /// Handles any other request that is valid after the boot.
    fn handle(&'static self, request: Request, host: &Channel) -> io::Result<()> {
        let (mut stream, workload) = (host.stream(), &self.workload);
        // Waits out any snapshot, and returns the connection if it is still open. That check keeps
        // a clone from carrying out a request that was waiting in its parent.
        let wait_until_usable = || {
            drop(self.instance.wait());
            if is_closed(host.stream()) {
                Err(io::ErrorKind::BrokenPipe.into())
            } else {
                host.stream().try_clone()
            }
        };
        let outcome = match request {
            Request::Start => return self.start(host),
            Request::Signal(number) => return self.signal(number, host),
            Request::Quiesce => return self.quiesce(host),
            Request::Trust(certificate) => {
                let _no_capture = self.instance.wait();
                trust::set(workload, Some(&certificate))?;
                return Ok(host.reply(&())?);
            }
            Request::WatchHealth if self.settings.boot.health_check.is_some() => {
                return health::watch(host);
            }
            Request::WatchHealth => return Err(io::Error::other("the image has no health check")),
            Request::Probe(Probe::Command(script)) => {
                let arguments = vec!["/bin/sh".to_owned(), "-c".to_owned(), script];
                hooks::check(workload, arguments, self.main(), hooks::PROBE_TIMEOUT)?;
                return Ok(host.reply(&())?);
            }
            Request::Exec(Exec { command, terminal, timeout }) => {
                let command = command.with_defaults(self.main());
                session::run(
                    workload,
                    wait_until_usable()?,
                    &command,
                    terminal,
                    Role::Exec { timeout },
                );
                return Ok(());
            }
            Request::Attach { .. } if !workload.is_idle() => {
                Err(io::Error::other("the VM's command has been started already"))
            }
            Request::Attach { terminal } => {
                let role = Role::Main { on_start: &|| self.start_health_checks() };
                let status =
                    session::run(workload, wait_until_usable()?, self.main(), terminal, role);
                // The VM must not end before the host has read all of the output.
                let _ = stream
                    .shutdown(Shutdown::Write)
                    .and_then(|()| io::copy(&mut stream, &mut io::sink()));
                shutdown::exit(self, status);
                return Ok(());
            }
            Request::CopyOut { path } => wait_until_usable().and_then(|host| {
                let output = stream::Writer(host, Frame::Output);
                workload.with_files(|| archive::pack(&self.resolve(&path), output))
            }),
            Request::CopyIn { path, name } => {
                self.copy_in(wait_until_usable()?, &path, name.as_deref())
            }
            Request::Export => {
                let (_no_writers, _no_capture) = (self.writers.write(), self.instance.wait());
                let frozen = freezer::freeze()?;
                if !frozen.wait_until_frozen(EXPORT_FREEZE_TIMEOUT) {
                    return Err(io::Error::other(format!(
                        "a process in the guest did not finish a system call in {} s, so its files may still change",
                        EXPORT_FREEZE_TIMEOUT.as_secs()
                    )));
                }
                host.reply(&self.settings.boot.image_config)?;
                trust::without_authority(workload, || self.export(stream))
            }
            other => return forward::handle(&other, host, Client::Local),
        };
        scrub::clear_stack();
        Frame::outcome(outcome).write_to(stream)
    }

    fn copy_in(&self, host: UnixStream, path: &Path, name: Option<&Path>) -> io::Result<()> {
        let (tar, _writing) = (stream::Reader::new(host), self.writers.read());
        let links = archive::Links::AreFollowed;
        let copied =
            self.workload.with_files(|| archive::unpack(tar, &self.resolve(path), name, links));
        // The host may have booted the VM only for this copy, and then stops it without warning.
        if self.workload.is_idle() {
            nix::unistd::sync();
        }
        copied
    }

    /// Sends the root file system without what is mounted in it, or was added for a mount.
    fn export(&self, host: &UnixStream) -> io::Result<()> {
        let root = Path::new(layer::ROOT);
        let added = self.settings.added_paths.0.iter();
        let added = added.filter_map(|path| Some(root.join(path.strip_prefix("/").ok()?)));
        archive::pack_root(root, &Vec::from_iter(added), stream::Writer(host, Frame::Output))
    }

    /// Resolves a relative path against the main command's working directory.
    fn resolve(&self, path: &Path) -> PathBuf {
        self.main().folder.clone().unwrap_or_default().join(path)
    }
}

//! The host's sockets that devices wait on.

use std::io;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

/// Events are edge-triggered, so a device that cannot go on needs no way to silence them. A
/// descriptor is watched until it is closed.
pub(super) struct Events(Epoll);

#[derive(Clone, Copy)]
pub(super) enum Source {
    /// A vsock connection, by its port on the host.
    Connection(u32),
    Listener,
    Network,
}

const LISTENER: u64 = 1 << 32;
const NETWORK: u64 = 2 << 32;

impl Events {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        let token = match source {
            Source::Connection(port) => port.into(),
            Source::Listener => LISTENER,
            Source::Network => NETWORK,
        };
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self.0.add(fd, EpollEvent::new(flags, token))?)
    }

    pub fn wait(&self) -> io::Result<impl Iterator<Item = Source>> {
        let mut events = [EpollEvent::empty(); 32];
        let count = match self.0.wait(&mut events, EpollTimeout::NONE) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        Ok(events.into_iter().take(count).map(|event| match event.data() {
            LISTENER => Source::Listener,
            token => token.try_into().map_or(Source::Network, Source::Connection),
        }))
    }
}

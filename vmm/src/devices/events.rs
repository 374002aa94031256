//! The host's sockets that devices wait on, and the timer of their limits.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;

/// Events are edge-triggered, so a device that cannot go on needs no way to silence them. A
/// descriptor is watched until it is closed.
pub(super) struct Events {
    epoll: Epoll,
    timer: TimerFd,
    /// When the timer fires, unless that has been reported.
    due: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    /// A vsock connection, by its port on the host.
    Connection(u32),
    Listener,
    Network,
    Timer,
}

const LISTENER: u64 = 1 << 32;
const NETWORK: u64 = 2 << 32;
const TIMER: u64 = 3 << 32;

impl Events {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let events = Self { epoll, timer, due: Mutex::default() };
        events.watch(&events.timer, Source::Timer).map(|()| events)
    }

    /// Has `Source::Timer` reported then, or sooner. `wait` must not be zero.
    pub fn wake_after(&self, wait: Duration) {
        let (mut due, wanted) = (self.due.lock(), Instant::now() + wait);
        if due.is_none_or(|due| wanted < due) {
            let set = self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty());
            *due = set.ok().map(|()| wanted);
        }
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        let token = match source {
            Source::Connection(port) => port.into(),
            Source::Listener => LISTENER,
            Source::Network => NETWORK,
            Source::Timer => TIMER,
        };
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self.epoll.add(fd, EpollEvent::new(flags, token))?)
    }

    pub fn wait(&self) -> io::Result<impl Iterator<Item = Source>> {
        let mut events = [EpollEvent::empty(); 32];
        let count = match self.epoll.wait(&mut events, EpollTimeout::NONE) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        Ok(events.into_iter().take(count).map(|event| match event.data() {
            LISTENER => Source::Listener,
            TIMER => {
                *self.due.lock() = None;
                Source::Timer
            }
            token => token.try_into().map_or(Source::Network, Source::Connection),
        }))
    }
}

//! The epoll on which the event thread waits: for the devices' host sockets, and for a timer.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;

use crate::layout::Slot;

/// An epoll with a timer. A descriptor is watched until it is closed. Events are edge-triggered, so
/// a device that cannot make progress needs no way to silence them.
pub(super) struct Events {
    epoll: Epoll,
    timer: TimerFd,
    /// When the timer will fire, or `None` if it is not armed or has been reported.
    due: Mutex<Option<Instant>>,
}

/// What has woken the event thread.
#[derive(Clone, Copy)]
pub(super) enum Event {
    /// A descriptor is ready that the device in `slot` watches under `token`.
    Ready {
        slot: Slot,
        token: u32,
    },
    Timer,
}

/// The timer's epoll data. For a device's descriptor, the data has the slot in its upper half and
/// the token in its lower half.
const TIMER: u64 = u64::MAX;

impl Events {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let events = Self { epoll, timer, due: Mutex::default() };
        events.add(&events.timer, event(TIMER, false)).map(|()| events)
    }

    /// Makes `Event::Timer` occur after `wait`, or sooner. All devices share the timer, which keeps
    /// only the earliest deadline, so a device that is woken too soon must ask again. `wait` must not
    /// be zero, which would disarm the timer.
    pub fn wake_after(&self, wait: Duration) {
        let (mut due, wanted) = (self.due.lock(), Instant::now() + wait);
        if due.is_none_or(|due| wanted < due) {
            let set = self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty());
            *due = set.ok().map(|()| wanted);
        }
    }

    /// Reports `Event::Ready` whenever `fd` becomes readable or writable. The device in `slot`
    /// chooses `token`, to tell its descriptors apart.
    pub fn watch(&self, fd: impl AsFd, slot: Slot, token: u32) -> io::Result<()> {
        self.add(fd, event(device_data(slot, token), true))
    }

    /// Like `watch`, but `fd` is not reported for being writable. A socket would be, each time that
    /// its peer reads.
    pub fn watch_input(&self, fd: impl AsFd, slot: Slot, token: u32) -> io::Result<()> {
        self.add(fd, event(device_data(slot, token), false))
    }

    /// Sets whether a watched descriptor is reported for being writable, now or later.
    pub fn watch_output(&self, fd: impl AsFd, slot: Slot, token: u32, on: bool) -> io::Result<()> {
        Ok(self.epoll.modify(fd, &mut event(device_data(slot, token), on))?)
    }

    /// Blocks until there are events, and returns them. After a signal there may be none.
    pub fn wait(&self) -> io::Result<impl Iterator<Item = Event>> {
        let mut events = [EpollEvent::empty(); 32];
        let count = match self.epoll.wait(&mut events, EpollTimeout::NONE) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        Ok(events.into_iter().take(count).map(|event| match event.data() {
            TIMER => {
                // The timer needs no read: it is edge-triggered, and arming it resets its count.
                *self.due.lock() = None;
                Event::Timer
            }
            data => {
                Event::Ready { slot: Slot((data >> 32) as u32), token: (data & 0xffff_ffff) as u32 }
            }
        }))
    }

    fn add(&self, fd: impl AsFd, event: EpollEvent) -> io::Result<()> {
        Ok(self.epoll.add(fd, event)?)
    }
}

fn device_data(slot: Slot, token: u32) -> u64 {
    u64::from(slot.0) << 32 | u64::from(token)
}

fn event(data: u64, has_output: bool) -> EpollEvent {
    let mut flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
    flags.set(EpollFlags::EPOLLOUT, has_output);
    EpollEvent::new(flags, data)
}

//! Descriptors as fields of messages.
//!
//! serde has no way to pass context to a field. So while a channel encodes or decodes a message,
//! its descriptors lie in a thread-local list, and the message holds their positions.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

thread_local! {
    static IN_TRANSIT: RefCell<Option<Vec<Fd>>> = const { RefCell::new(None) };
}

/// A descriptor that can be sent over a [`crate::Channel`]. Clones share it.
#[derive(Clone, Debug)]
pub struct Fd(Arc<OwnedFd>);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(fd.into()))
    }

    /// Duplicates the descriptor only if a clone still has it.
    pub fn into_owned<T: From<OwnedFd>>(self) -> io::Result<T> {
        Arc::try_unwrap(self.0).or_else(|shared| shared.try_clone()).map(T::from)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `code` with `fds` as the list, and returns the list as it is afterwards.
pub(crate) fn in_transit<T>(fds: Vec<Fd>, code: impl FnOnce() -> T) -> (T, Vec<Fd>) {
    IN_TRANSIT.set(Some(fds));
    (code(), IN_TRANSIT.take().unwrap_or_default())
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let position = IN_TRANSIT.with_borrow_mut(|fds| {
            let fds = fds.as_mut()?;
            fds.push(self.clone());
            Some(fds.len() - 1)
        });
        position
            .ok_or_else(|| ser::Error::custom("a descriptor needs a channel"))?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let position = usize::deserialize(deserializer)?;
        let fd = IN_TRANSIT.with_borrow(|fds| fds.as_ref()?.get(position).cloned());
        fd.ok_or_else(|| de::Error::custom("a descriptor is missing"))
    }
}

//! File descriptors as fields of messages.
//!
//! A descriptor travels beside a message's bytes, and serde cannot pass such context to a field. So
//! while a channel encodes or decodes a message, the descriptors are kept in a thread-local list,
//! and each [`Fd`] is serialized as its index in that list.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

thread_local! {
    /// The descriptors of the message that this thread is encoding or decoding, if any.
    static MESSAGE_FDS: RefCell<Option<Vec<Fd>>> = const { RefCell::new(None) };
}

/// A descriptor that can be sent over a [`crate::Channel`]. Clones share it.
#[derive(Clone, Debug)]
pub struct Fd(Arc<OwnedFd>);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(fd.into()))
    }

    /// Converts this into an owned type such as `File`. The descriptor is duplicated only if a
    /// clone of this `Fd` still exists.
    pub fn into_owned<T: From<OwnedFd>>(self) -> io::Result<T> {
        Arc::try_unwrap(self.0).or_else(|shared| shared.try_clone()).map(T::from)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `encode_or_decode` with `fds` as the thread's list, and returns its result and the final
/// list.
pub(crate) fn with_message_fds<T>(
    fds: Vec<Fd>,
    encode_or_decode: impl FnOnce() -> T,
) -> (T, Vec<Fd>) {
    MESSAGE_FDS.set(Some(fds));
    (encode_or_decode(), MESSAGE_FDS.take().unwrap_or_default())
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let position = MESSAGE_FDS.with_borrow_mut(|fds| {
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
        let fd = MESSAGE_FDS.with_borrow(|fds| fds.as_ref()?.get(position).cloned());
        fd.ok_or_else(|| de::Error::custom("a descriptor is missing"))
    }
}

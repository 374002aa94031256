//! The container format of a machine's saved state: a list of parts, each with a kind and a version.
//!
//! Each device and each vCPU is a part of its own, so a change to one leaves the others' stored
//! form alone. `docs/internals/format.md` lists the kinds.
//!
//! To change a part, keep its old struct under another name, with the same `KIND` and the old
//! `VERSION`. Give the new struct the next version, and implement [`StatePart::migrate`] on it.

use std::cmp::Ordering;
use std::collections::VecDeque;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::{Error, Result};

/// A struct that is stored as one part. The encoding is positional, so any change to the struct's
/// fields needs a new version.
pub(crate) trait StatePart: Serialize + DeserializeOwned {
    /// The name under which the part is stored. It never changes.
    const KIND: &str;
    /// The version that this build writes, counted from 1.
    const VERSION: u32;

    /// Reads a part whose `version` is older than [`Self::VERSION`]. By default that is refused.
    ///
    /// Implement it as `Previous::decode(version, bytes).map(Self::from)`. Each struct then has to
    /// know only its predecessor, and the chain reaches every older version.
    fn migrate(version: u32, _bytes: &[u8]) -> Result<Self> {
        Err(Error::OlderState { kind: Self::KIND, version })
    }

    /// Reads a part of this kind that was stored at any version.
    fn decode(version: u32, bytes: &[u8]) -> Result<Self> {
        match version.cmp(&Self::VERSION) {
            Ordering::Equal => from_bytes(bytes),
            Ordering::Less => Self::migrate(version, bytes),
            Ordering::Greater => Err(Error::NewerState { kind: Self::KIND.to_owned(), version }),
        }
    }
}

/// The parts of one machine, in the order in which they are stored.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Parts(pub(crate) VecDeque<Part>);

/// One part in its stored form.
#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub kind: String,
    pub version: u32,
    pub data: ByteBuf,
}

impl Parts {
    /// Encodes `state` at its current version, and appends it.
    pub fn push<S: StatePart>(&mut self, state: &S) {
        let (kind, data) = (S::KIND.to_owned(), to_bytes(state).into());
        self.0.push_back(Part { kind, version: S::VERSION, data });
    }

    /// Removes and decodes the first part of a kind. Fails if there is none.
    pub fn take<S: StatePart>(&mut self) -> Result<S> {
        let position = self.0.iter().position(|part| part.kind == S::KIND);
        match position.and_then(|position| self.0.remove(position)) {
            Some(part) => S::decode(part.version, &part.data),
            None => Err(Error::BadState(format!("it lacks a {} part", S::KIND))),
        }
    }

    /// Removes and decodes all parts of a kind, in order.
    pub fn take_all<S: StatePart>(&mut self) -> Result<Vec<S>> {
        let count = self.0.iter().filter(|part| part.kind == S::KIND).count();
        (0..count).map(|_| self.take()).collect()
    }

    /// Fails if a part has not been taken. Such a part belongs to a device that only a newer mvm
    /// has, and running without that device would break the guest.
    pub fn finish(mut self) -> Result<()> {
        match self.0.pop_front() {
            Some(Part { kind, version, .. }) => Err(Error::NewerState { kind, version }),
            None => Ok(()),
        }
    }
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("saved state is plain data")
}

pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::BadState(cause.to_string()))
}

#[cfg(test)]
mod tests {
    use mvm_wire::FailureKind;

    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct TimerV1 {
        seconds: u32,
    }

    #[derive(Debug, Serialize, Deserialize)]
    struct TimerV2 {
        millis: u64,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Timer {
        repeats: bool,
        millis: u64,
    }

    impl StatePart for TimerV1 {
        const KIND: &str = "timer";
        const VERSION: u32 = 1;
    }

    impl StatePart for TimerV2 {
        const KIND: &str = "timer";
        const VERSION: u32 = 2;

        fn migrate(version: u32, bytes: &[u8]) -> Result<Self> {
            let old = TimerV1::decode(version, bytes)?;
            Ok(Self { millis: u64::from(old.seconds) * 1000 })
        }
    }

    impl StatePart for Timer {
        const KIND: &str = "timer";
        const VERSION: u32 = 3;

        fn migrate(version: u32, bytes: &[u8]) -> Result<Self> {
            let old = TimerV2::decode(version, bytes)?;
            Ok(Self { repeats: false, millis: old.millis })
        }
    }

    fn stored(kind: &str, version: u32, data: &[u8]) -> Parts {
        Parts([Part { kind: kind.to_owned(), version, data: data.to_vec().into() }].into())
    }

    #[test]
    fn each_older_version_is_migrated_step_by_step() {
        let mut parts = Parts::default();
        parts.push(&TimerV1 { seconds: 2 });
        parts.push(&TimerV2 { millis: 30 });
        parts.push(&Timer { repeats: true, millis: 4 });
        let mut parts: Parts = from_bytes(&to_bytes(&parts)).unwrap();
        let expected = [(false, 2000), (false, 30), (true, 4)];
        let expected = expected.map(|(repeats, millis)| Timer { repeats, millis });
        assert_eq!(parts.take_all::<Timer>().unwrap(), expected);
        parts.finish().unwrap();
    }

    #[test]
    fn an_older_part_that_cannot_be_migrated_is_not_called_newer() {
        let error = stored("timer", 0, &[1]).take::<Timer>().unwrap_err();
        assert!(matches!(error, Error::OlderState { kind: "timer", version: 0 }), "{error}");
        assert!(matches!(error.kind(), FailureKind::Incompatible));
        let cut_off = stored("timer", 1, &[]).take::<Timer>().unwrap_err();
        assert!(matches!(cut_off, Error::BadState(_)), "{cut_off}");
    }

    #[test]
    fn a_newer_version_is_refused_though_its_bytes_could_be_read() {
        assert!(stored("timer", 3, &[1, 4]).take::<Timer>().is_ok());
        let error = stored("timer", 4, &[1, 4]).take::<Timer>().unwrap_err();
        assert!(matches!(&error, Error::NewerState { kind, version: 4 } if kind == "timer"));
    }

    #[test]
    fn a_part_of_an_unknown_kind_is_refused_by_name() {
        let mut parts = stored("gpu", 1, &[]);
        assert!(parts.take_all::<Timer>().unwrap().is_empty());
        let error = parts.finish().unwrap_err();
        assert!(matches!(&error, Error::NewerState { kind, version: 1 } if kind == "gpu"));
    }
}

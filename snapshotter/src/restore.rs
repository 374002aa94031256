//! Reads a manifest as a VM, and plans its restore. Nothing here reads from the store.

use std::cmp::Reverse;

use bytes::Bytes;
use mvm_store::{MapRoot, Snapshot};
use mvm_vmm::{MachineState, PageRange};

use crate::{Error, HostCpu};

/// Each hole costs a system call on the restore path, so only the longest few get one.
const MAX_HOLES: usize = 32;
const MIN_HOLE_PAGES: u32 = 512;

/// The machine in a snapshot.
pub struct Contents<'a> {
    pub state: MachineState,
    pub memory: &'a MapRoot,
}

impl<'a> Contents<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Result<Self, Error> {
        let unusable = |cause| Error::Unusable { name: snapshot.name.clone(), cause };
        let state = MachineState::decode(&snapshot.manifest.payload).map_err(unusable)?;
        match crate::memory(&snapshot.manifest) {
            Some(memory) if memory.pages() == state.config.pages() => Ok(Self { state, memory }),
            _ => Err(unusable(mvm_vmm::Error::BadState("its memory does not fit".to_owned()))),
        }
    }
}

/// What a VMM and a page handler need to bring a snapshot to life on this host.
pub struct RestorePlan {
    pub config: mvm_vmm::MachineConfig,
    /// An encoded [`MachineState`].
    pub state: Bytes,
    pub memory: MapRoot,
    /// Long runs of zeroes, which need no handler.
    pub holes: Vec<PageRange>,
}

impl RestorePlan {
    pub fn new(snapshot: &Snapshot, host: &HostCpu) -> Result<Self, Error> {
        let Contents { state, memory } = Contents::of(snapshot)?;
        let differences = host.differences(&state.cpu, state.config, state.msrs_in_use());
        if !differences.is_empty() {
            return Err(Error::Incompatible { name: snapshot.name.clone(), differences });
        }
        let holes = memory.holes().into_iter();
        let mut holes: Vec<PageRange> = holes
            .map(|hole| PageRange { first: hole.start.0, count: hole.end.0 - hole.start.0 })
            .filter(|hole| hole.count >= MIN_HOLE_PAGES)
            .collect();
        holes.sort_by_key(|hole| Reverse(hole.count));
        holes.truncate(MAX_HOLES);
        let (config, state) = (state.config, snapshot.manifest.payload.clone());
        Ok(Self { config, state, memory: memory.clone(), holes })
    }
}

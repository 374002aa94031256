//! Reads a manifest as a VM, and plans its restore. Nothing here reads from the store.

use std::cmp::Reverse;

use bytes::Bytes;
use mvm_store::Snapshot;
use mvm_vmm::{MachineState, PageRange};

use crate::layout::{MEMORY, disk_name};
use crate::{Error, HostCpu, Layout};

/// Each hole costs a system call on the restore path, so only the longest few get one.
const MAX_HOLES: usize = 32;
const MIN_HOLE_PAGES: u32 = 512;

/// The machine in a snapshot.
pub struct Contents {
    pub state: MachineState,
    pub layout: Layout,
}

impl Contents {
    pub fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        let unusable = |cause| Error::Unusable { name: snapshot.name.clone(), cause };
        let state = MachineState::decode(&snapshot.manifest.payload).map_err(unusable)?;
        let map = |name: &str, pages: u32| match snapshot.manifest.maps.get(name) {
            Some(map) if map.pages() == pages => Ok(Some(map.clone())),
            _ => Err(unusable(mvm_vmm::Error::BadState(format!("its {name} does not fit")))),
        };
        let disks = state.disks().into_iter().enumerate();
        let disks = disks.map(|(index, shape)| Ok((shape, map(&disk_name(index), shape.pages)?)));
        let layout = Layout {
            config: state.config,
            memory: map(MEMORY, state.config.pages())?,
            disks: disks.collect::<Result<_, Error>>()?,
            has_agent: state.has_agent(),
        };
        Ok(Self { state, layout })
    }
}

/// What a VMM and a page handler need to bring a snapshot to life on this host.
pub struct RestorePlan {
    pub layout: Layout,
    /// An encoded [`MachineState`].
    pub state: Bytes,
    /// Long runs of zeroes, which need no handler.
    pub holes: Vec<PageRange>,
}

impl RestorePlan {
    pub fn new(snapshot: &Snapshot, host: &HostCpu) -> Result<Self, Error> {
        let Contents { state, layout } = Contents::of(snapshot)?;
        let differences = host.differences(&state.cpu, state.config, state.msrs_in_use());
        if !differences.is_empty() {
            return Err(Error::Incompatible { name: snapshot.name.clone(), differences });
        }
        let holes = layout.memory.iter().flat_map(|memory| memory.holes());
        let mut holes: Vec<PageRange> = holes
            .map(|hole| PageRange { first: hole.start.0, count: hole.end.0 - hole.start.0 })
            .filter(|hole| hole.count >= MIN_HOLE_PAGES)
            .collect();
        holes.sort_by_key(|hole| Reverse(hole.count));
        holes.truncate(MAX_HOLES);
        Ok(Self { layout, state: snapshot.manifest.payload.clone(), holes })
    }
}

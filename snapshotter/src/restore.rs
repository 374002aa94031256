//! Reads a manifest as a VM, and plans its restore. Nothing here reads from the store.

use bytes::Bytes;
use mvm_store::{Name, Snapshot};
use mvm_vmm::{CpuModel, MachineState, PageRange, RateLimits};

use crate::layout::{MEMORY, disk_name};
use crate::{Error, HostCpu, Layout};

/// The machine in a snapshot: its decoded state, and its page maps.
pub struct Contents {
    pub state: MachineState,
    pub layout: Layout,
}

impl Contents {
    /// Decodes a snapshot's payload, and checks that its maps have the sizes that the state
    /// expects.
    pub fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        if crate::firecracker::memory(snapshot).is_ok() {
            return Err(Error::Firecrackers(snapshot.name.clone()));
        }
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

/// What a VMM and a page handler need to restore a snapshot on this host.
#[derive(Clone)]
pub struct RestorePlan {
    pub layout: Layout,
    pub cpu: CpuModel,
    pub limits: RateLimits,
    /// An encoded [`MachineState`].
    pub state: Bytes,
    /// Long runs of zeroes in the memory. The VMM maps them as anonymous memory, so they never
    /// fault to the handler.
    pub holes: Vec<PageRange>,
}

impl RestorePlan {
    /// Fails if this host's CPU cannot run the snapshot.
    pub fn new(snapshot: &Snapshot, contents: Contents, host: &HostCpu) -> Result<Self, Error> {
        Self::of(&snapshot.name, snapshot.manifest.payload.clone(), contents, host)
    }

    /// Like `new`, for the machine of a sleeping VM. `encoded` is the state in `contents`.
    pub fn of(
        name: &Name,
        encoded: Bytes,
        contents: Contents,
        host: &HostCpu,
    ) -> Result<Self, Error> {
        let Contents { state, layout } = contents;
        let differences = host.incompatibilities(&state);
        if !differences.is_empty() {
            return Err(Error::Incompatible { name: name.clone(), differences });
        }
        let holes = layout.memory.iter().flat_map(|memory| memory.holes());
        let holes = PageRange::best_holes(holes.map(|hole| (hole.start.0..hole.end.0).into()));
        Ok(Self { layout, limits: state.limits().clone(), cpu: state.cpu, state: encoded, holes })
    }
}

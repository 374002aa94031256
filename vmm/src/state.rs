//! All of a machine but its memory, as plain data.
//!
//! It is stored as a list of parts, each with its own kind and version, so a change to one device
//! leaves the others' snapshots alone.

use std::collections::VecDeque;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::chipset::ChipsetState;
use crate::cpu::{ARCH_CAPABILITIES, VcpuState, is_untouched};
use crate::devices::DevicesState;
use crate::error::{Error, Result};
use crate::{CpuModel, DiskShape, MachineConfig};

/// The stored form of one part. Any change to its fields needs a new version.
pub(crate) trait StatePart: Serialize + DeserializeOwned {
    const KIND: &str;
    const VERSION: u32;
}

pub struct MachineState {
    pub config: MachineConfig,
    pub cpu: CpuModel,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) chipset: ChipsetState,
    pub(crate) devices: DevicesState,
}

impl MachineState {
    pub fn encode(&self) -> Vec<u8> {
        let mut parts = Parts::default();
        parts.push(&self.config);
        parts.push(&self.cpu);
        self.vcpus.iter().for_each(|vcpu| parts.push(vcpu));
        parts.push(&self.chipset);
        self.devices.push_to(&mut parts);
        to_bytes(&parts)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut parts: Parts = from_bytes(bytes)?;
        let config: MachineConfig = parts.take()?;
        let state = Self {
            config,
            cpu: parts.take()?,
            vcpus: (0..config.cpus()).map(|_| parts.take()).collect::<Result<_>>()?,
            chipset: parts.take()?,
            devices: DevicesState::take_from(&mut parts)?,
        };
        // Leaving out a device that a newer mvm saved would break the guest.
        parts.0.pop_front().map_or(Ok(state), |unknown| Err(unknown.too_new()))
    }

    pub fn disks(&self) -> Vec<DiskShape> {
        self.devices.disks()
    }

    pub fn has_agent(&self) -> bool {
        self.devices.has_agent()
    }

    /// What the guest was told in `IA32_ARCH_CAPABILITIES`, if the state holds that MSR.
    pub fn arch_capabilities(&self) -> Option<u64> {
        self.vcpus.first()?.msr(ARCH_CAPABILITIES)
    }

    /// The MSRs that may hold something of the guest's. A host that lacks one cannot run this machine.
    pub fn msrs_in_use(&self) -> impl Iterator<Item = u32> {
        let all = self.vcpus.iter().flat_map(|vcpu| &vcpu.msrs);
        all.filter(|&&msr| !is_untouched(msr)).map(|msr| msr.0)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Parts(pub(crate) VecDeque<Part>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub kind: String,
    pub version: u32,
    pub data: ByteBuf,
}

impl Parts {
    pub fn push<S: StatePart>(&mut self, state: &S) {
        let (kind, data) = (S::KIND.to_owned(), to_bytes(state).into());
        self.0.push_back(Part { kind, version: S::VERSION, data });
    }

    /// Removes the first part of a kind.
    pub fn take<S: StatePart>(&mut self) -> Result<S> {
        let position = self.0.iter().position(|part| part.kind == S::KIND);
        match position.and_then(|position| self.0.remove(position)) {
            Some(part) if part.version == S::VERSION => from_bytes(&part.data),
            Some(part) => Err(part.too_new()),
            None => Err(Error::BadState(format!("it lacks a {} part", S::KIND))),
        }
    }

    pub fn take_all<S: StatePart>(&mut self) -> Result<Vec<S>> {
        let count = self.0.iter().filter(|part| part.kind == S::KIND).count();
        (0..count).map(|_| self.take()).collect()
    }
}

impl Part {
    fn too_new(self) -> Error {
        Error::NewerState { kind: self.kind, version: self.version }
    }
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("saved state is plain data")
}

pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::BadState(cause.to_string()))
}

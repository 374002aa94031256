//! A whole machine: booted or restored, then paused, resumed and saved.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use mvm_wire::ExitRecord;

use crate::chipset::ChipsetState;
use crate::cpu::{Frozen, Vcpu, VcpuThreads};
use crate::devices::{Console, Devices, DevicesState};
use crate::error::Result;
use crate::memory::Ram;
use crate::vm::Vm;
use crate::{BootFiles, CpuModel, MachineConfig, MachineState, boot};

/// What a machine is connected to on this host. None of it is part of a snapshot.
pub(crate) struct Host {
    pub console: Console,
    pub exits: Sender<ExitRecord>,
}

/// It starts out paused, and lives until the process ends.
pub(crate) struct Machine {
    config: MachineConfig,
    cpu: CpuModel,
    vm: Arc<Vm>,
    pub vcpus: VcpuThreads,
    pub devices: Arc<Devices>,
    pub console: Console,
}

/// A machine up to the point where a boot and a restore differ.
struct Blank {
    config: MachineConfig,
    cpu: CpuModel,
    vm: Arc<Vm>,
    vcpus: Vec<Vcpu>,
}

impl Blank {
    fn new(config: MachineConfig, cpu: CpuModel, ram: Ram) -> Result<Self> {
        let vm = Arc::new(Vm::new(ram)?);
        let vcpus = (0..config.cpus()).map(|id| Vcpu::new(&vm, &cpu, id, config.cpus()));
        Ok(Self { vcpus: vcpus.collect::<Result<_>>()?, config, cpu, vm })
    }

    fn finish(self, devices: DevicesState, host: Host) -> Result<Machine> {
        let Self { config, cpu, vm, vcpus } = self;
        let devices = Arc::new(Devices::new(&vm, devices, host.console.clone())?);
        let vcpus = VcpuThreads::spawn(vcpus, &devices, &host.exits)?;
        Ok(Machine { config, cpu, vm, vcpus, devices, console: host.console })
    }
}

impl Machine {
    pub fn boot(
        config: MachineConfig,
        cpu: CpuModel,
        files: BootFiles,
        cmdline: &str,
        host: Host,
    ) -> Result<Self> {
        let blank = Blank::new(config, cpu, Ram::zeroed(config)?)?;
        blank.vcpus.iter().try_for_each(Vcpu::power_on)?;
        boot::load(config, blank.vm.ram.guest(), &blank.vcpus[0], files, cmdline)?;
        blank.finish(DevicesState::default(), host)
    }

    pub fn restore(state: MachineState, ram: Ram, host: Host) -> Result<Self> {
        let mut blank = Blank::new(state.config, state.cpu, ram)?;
        for (vcpu, saved) in blank.vcpus.iter_mut().zip(&state.vcpus) {
            vcpu.restore(saved)?;
        }
        state.chipset.restore(&blank.vm.fd)?;
        blank.finish(state.devices, host)
    }

    pub fn ram(&self) -> &Ram {
        &self.vm.ram
    }

    /// The state belongs with the memory as it is for as long as `frozen` lives.
    pub fn save(&self, frozen: &Frozen<'_>) -> Result<MachineState> {
        let (devices, (vcpus, chipset)) =
            self.devices.save_with(|| (frozen.save(), ChipsetState::save(&self.vm.fd)));
        let (config, cpu) = (self.config, self.cpu.clone());
        Ok(MachineState { config, cpu, vcpus: vcpus?, chipset: chipset?, devices })
    }
}

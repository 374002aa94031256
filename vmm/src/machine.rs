//! A whole machine: how it is booted or restored, and how it is frozen and saved.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use mvm_wire::ExitRecord;

use crate::boot::{self, BootFiles};
use crate::chipset::ChipsetState;
use crate::confine::{ParkedThread, ThreadRole};
use crate::cpu::{FrozenVcpus, TscReference, Vcpu, VcpuThreads, restore_tscs};
use crate::devices::{Backends, Console, Devices, DevicesState, FrozenDevices};
use crate::error::{Error, Result};
use crate::memory::{PageRange, Ram};
use crate::vm::Vm;
use crate::{CpuModel, DeviceConfig, MachineConfig, MachineOptions, MachineState};

/// What a machine is connected to on this host. None of it is part of a snapshot.
pub(crate) struct HostResources {
    pub backends: Backends,
    /// Receives the reason when the machine ends.
    pub exits: Sender<ExitRecord>,
    pub threads: MachineThreads,
}

/// The threads that will run a machine's vCPUs and its devices' events. They are started and
/// confined ahead of time, so that a restore does not wait for that.
pub(crate) struct MachineThreads {
    vcpus: Vec<ParkedThread>,
    events: ParkedThread,
}

impl MachineThreads {
    pub fn new(config: MachineConfig) -> Result<Self> {
        let vcpus =
            (0..config.cpus()).map(|id| ParkedThread::new(ThreadRole::Vcpu, &format!("vcpu{id}")));
        let events = ParkedThread::new(ThreadRole::Device, "events")?;
        Ok(Self { vcpus: vcpus.collect::<Result<_>>()?, events })
    }
}

/// A booted or restored machine. It starts out paused, and lives until the process ends.
pub(crate) struct Machine {
    config: MachineConfig,
    cpu: CpuModel,
    vm: Arc<Vm>,
    pub vcpus: VcpuThreads,
    pub devices: Arc<Devices>,
    pub console: Console,
}

/// A KVM VM with its RAM and vCPUs, but no guest. A boot and a restore both start from it, so a
/// spare VMM builds it before it knows what it will run.
pub(crate) struct PreparedMachine {
    config: MachineConfig,
    cpu: CpuModel,
    vm: Arc<Vm>,
    vcpus: Vec<Vcpu>,
}

impl PreparedMachine {
    pub fn new(config: MachineConfig, cpu: CpuModel, options: MachineOptions) -> Result<Self> {
        let is_anonymous = options.has_huge_pages || options.avoids_memfd;
        let ram = if is_anonymous {
            Ram::anonymous(config, options.has_huge_pages)
        } else {
            Ram::new(config)
        };
        let vm = Arc::new(Vm::new(ram?)?);
        let vcpus =
            (0..config.cpus()).map(|id| Vcpu::new(&vm, &cpu, id, config.cpus(), options.has_smt));
        Ok(Self { vcpus: vcpus.collect::<Result<_>>()?, config, cpu, vm })
    }

    pub fn ram(&self) -> &Ram {
        &self.vm.ram
    }

    pub fn can_prefault(&self) -> bool {
        self.vcpus[0].can_prefault()
    }

    /// Enters pages into KVM's page tables, so that the guest does not exit when it first uses them.
    pub fn prefault(&self, pages: PageRange) -> Result<()> {
        self.vcpus[0].prefault(pages)
    }

    /// Loads a kernel, and builds the devices in their power-on state.
    pub fn boot(
        self,
        files: BootFiles,
        device_config: DeviceConfig,
        host: HostResources,
    ) -> Result<Machine> {
        self.vm.ram.map_boot_memfd()?;
        self.vcpus.iter().try_for_each(|vcpu| vcpu.power_on(&device_config.msr_changes))?;
        let disks = host.backends.disk_shapes();
        boot::load(
            self.config,
            self.vm.ram.guest(),
            &self.vcpus[0],
            files,
            &device_config.describe(&disks),
        )?;
        self.finish(DevicesState::at_power_on(&disks, device_config), host)
    }

    /// The first half of a restore, which may be done long before the second. The RAM must have its
    /// content already, because restoring a vCPU can read guest memory.
    pub fn restore_vcpus(&mut self, state: &MachineState) -> Result<()> {
        if state.config != self.config || state.cpu != self.cpu {
            return Err(Error::BadState("it is of another machine".to_owned()));
        }
        self.vcpus.iter_mut().zip(&state.vcpus).try_for_each(|(vcpu, saved)| vcpu.restore(saved))
    }

    /// The second half of a restore: it sets the clocks, the chipset and the devices.
    pub fn restore(self, state: MachineState, host: HostResources) -> Result<Machine> {
        restore_tscs(&self.vcpus, &state.vcpus)?;
        let tsc_reference = TscReference::new(&self.vcpus[0], &state.vcpus[0], self.cpu.tsc_khz);
        state.chipset.restore(&self.vm.fd, &tsc_reference)?;
        let machine = self.finish(state.devices, host)?;
        machine.devices.notify_new_generation().map(|()| machine)
    }

    /// Builds the devices, and hands the vCPUs and the devices to their threads.
    fn finish(self, devices: DevicesState, host: HostResources) -> Result<Machine> {
        let Self { config, cpu, vm, vcpus } = self;
        let console = host.backends.console.clone();
        let devices = Arc::new(Devices::new(&vm, devices, host.backends)?);
        let vcpus =
            VcpuThreads::spawn(vcpus.into_iter().zip(host.threads.vcpus), &devices, &host.exits)?;
        let served = devices.clone();
        host.threads.events.run(move || {
            let failure = |cause| ExitRecord::failure(format!("its devices failed: {cause}"));
            let _ = served.serve().or_else(|cause| host.exits.send(failure(cause)));
        });
        Ok(Machine { config, cpu, vm, vcpus, devices, console })
    }
}

impl Machine {
    pub fn ram(&self) -> &Ram {
        &self.vm.ram
    }

    /// Stops the vCPUs and then the devices, until the result is dropped.
    pub fn freeze(&self) -> Result<FrozenMachine<'_>> {
        let vcpus = self.vcpus.freeze()?;
        Ok(FrozenMachine { machine: self, devices: self.devices.freeze()?, vcpus })
    }
}

/// A guard over a machine in which nothing changes. Its state, memory and disks all belong to one
/// instant. Dropping the guard lets the machine run on. Fields drop in order, so the devices thaw
/// before the vCPUs.
pub(crate) struct FrozenMachine<'a> {
    machine: &'a Machine,
    devices: FrozenDevices<'a>,
    vcpus: FrozenVcpus<'a>,
}

impl FrozenMachine<'_> {
    pub fn save(&self) -> Result<MachineState> {
        let Machine { config, cpu, vm, .. } = self.machine;
        // The UART stays locked until the chipset is saved, so console input cannot raise an interrupt
        // in between.
        let (devices, rest) = self.devices.save_then(|| {
            let (vcpus, clock_ns) = self.vcpus.save(cpu.tsc_khz)?;
            ChipsetState::save(&vm.fd, clock_ns).map(|chipset| (vcpus, chipset))
        });
        let ((vcpus, chipset), config, cpu) = (rest?, *config, cpu.clone());
        Ok(MachineState { config, cpu, vcpus, chipset, devices })
    }
}

//! Whole machines on this host's KVM, with the witness as the guest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::thread::JoinHandleExt;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mvm_wire::ExitRecord;
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use crate::boot::BootFiles;
use crate::devices::{Backends, Console};
use crate::machine::{HostResources, Machine, MachineThreads, PreparedMachine};
use crate::parts::{Part, Parts, from_bytes, to_bytes};
use crate::{CpuModel, Error, MachineConfig, MachineState};

const MEMORY: usize = 24 << 20;
const TSC: u32 = 0x10;

struct Guest {
    machine: Machine,
    log: File,
    exits: Receiver<ExitRecord>,
}

fn config() -> MachineConfig {
    MachineConfig::new(MEMORY as u64, 2).unwrap()
}

impl Guest {
    fn build(make: impl FnOnce(HostResources) -> Result<Machine, Error>) -> Result<Self, Error> {
        let (log, (sender, exits)) = (tempfile::tempfile().unwrap(), mpsc::channel());
        let console = Console::new(log.try_clone().unwrap(), None).unwrap();
        let backends =
            Backends { console, disks: Vec::new(), drives: Vec::new(), links: Default::default() };
        let threads = MachineThreads::new(config())?;
        Ok(Self { machine: make(HostResources { backends, exits: sender, threads })?, log, exits })
    }

    fn boot() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (script, path) = ("../fixtures/kernels/witness/build", folder.path().join("witness"));
        assert!(Command::new(script).arg(&path).status().unwrap().success());
        let files = BootFiles {
            kernel: File::open(path).unwrap(),
            initrd: None,
            cmdline: "witness.heap=4 witness.hot=1".to_owned(),
            protocol: Default::default(),
        };
        let cpu = CpuModel::of_host().unwrap();
        let boot = |host| {
            PreparedMachine::new(config(), cpu, Default::default())?.boot(
                files,
                Default::default(),
                host,
            )
        };
        let guest = Self::build(boot).unwrap();
        guest.machine.vcpus.resume();
        guest.wait_for("READY\n");
        guest
    }

    /// Leaves the machine paused.
    fn save(&self) -> MachineState {
        self.machine.vcpus.pause().unwrap();
        let state = self.machine.freeze().unwrap().save().unwrap();
        MachineState::decode(&state.encode()).unwrap()
    }

    /// A paused machine with `state`, and a copy of this one's memory.
    fn restore(&self, state: MachineState) -> Result<Self, Error> {
        let (mut prepared, mut bytes) = (
            PreparedMachine::new(state.config, state.cpu.clone(), Default::default()).unwrap(),
            vec![0; MEMORY],
        );
        self.machine.ram().guest().read_slice(&mut bytes, GuestAddress(0)).unwrap();
        prepared.ram().guest().write_slice(&bytes, GuestAddress(0)).unwrap();
        prepared.restore_vcpus(&state)?;
        Self::build(|host| prepared.restore(state, host))
    }

    fn output(&self) -> String {
        let mut bytes = vec![0; self.log.metadata().unwrap().len().try_into().unwrap()];
        self.log.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    fn send(&self, input: &str) {
        assert!(self.machine.devices.console_input(input.as_bytes()));
    }

    fn wait_for(&self, text: &str) {
        self.wait_until(|output| output.contains(text));
    }

    fn wait_until(&self, condition: impl Fn(&str) -> bool) {
        let began = Instant::now();
        while !condition(&self.output()) {
            assert!(began.elapsed() < Duration::from_secs(120), "stuck after {:?}", self.output());
            sleep(Duration::from_millis(1));
        }
    }
}

fn answers(count: u32) -> String {
    (1..=count).fold("READY\n".to_owned(), |text, n| text + &format!("OK {n}\n"))
}

#[test]
fn a_restored_machine_saves_the_same_state_but_for_its_clocks() {
    let guest = Guest::boot();
    let mut state = guest.save();
    // The witness uses no vector register. So give both halves of YMM0 a value, and mark them as
    // in use in the XSAVE header. The lab's CPU has only the lower half.
    let (upper, in_use) =
        if is_x86_feature_detected!("avx") { ([5, 6, 7, 8], 0b111) } else { ([0; 4], 0b11) };
    state.vcpus[0].xsave[40..44].copy_from_slice(&[1, 2, 3, 4]);
    state.vcpus[0].xsave[144..148].copy_from_slice(&upper);
    state.vcpus[0].xsave[128] |= in_use;
    let mut first = MachineState::decode(&state.encode()).unwrap();
    let mut second = guest.restore(state).unwrap().save();

    assert_eq!(second.vcpus[0].xsave[40..44], [1, 2, 3, 4]);
    assert_eq!(second.vcpus[0].xsave[144..148], upper);
    let tsc = |state: &MachineState| state.vcpus[0].msrs.iter().find(|msr| msr.0 == TSC).unwrap().1;
    assert!(tsc(&second) >= tsc(&first) && second.chipset.clock_ns >= first.chipset.clock_ns);
    let by_tsc = (tsc(&second) - tsc(&first)) * 1_000_000 / u64::from(first.cpu.tsc_khz);
    let skew = by_tsc.abs_diff(second.chipset.clock_ns - first.chipset.clock_ns);
    assert!(skew < 500_000, "the clocks have parted by {skew} ns");
    // The restore has raised the VMGenID interrupt, which the masked 8259 keeps as a request.
    const REQUEST_REGISTER: usize = 9;
    first.chipset.irqchips[0].as_mut_bytes()[REQUEST_REGISTER] |=
        1 << crate::layout::GENERATION_IRQ;
    for state in [&mut first, &mut second] {
        state.chipset.clock_ns = 0;
        for vcpu in &mut state.vcpus {
            vcpu.msrs.retain(|msr| msr.0 != TSC);
            vcpu.msrs.sort_unstable();
        }
    }
    assert_eq!(first.vcpus[0].msrs, second.vcpus[0].msrs);
    let [first, second] = [first, second].map(|it| from_bytes::<Parts>(&it.encode()).unwrap().0);
    assert_eq!(first.len(), second.len());
    for (one, other) in first.iter().zip(&second) {
        assert_eq!((&one.kind, &one.data), (&other.kind, &other.data));
    }
}

#[test]
fn the_tscs_agree_after_a_restore_however_far_apart_they_were_saved() {
    let guest = Guest::boot();
    let mut state = guest.save();
    // As if the VMM had been held up for three seconds between the two vCPUs.
    let delay = 3000 * u64::from(state.cpu.tsc_khz);
    state.vcpus[1].msrs.iter_mut().filter(|msr| msr.0 == TSC).for_each(|msr| msr.1 += delay);
    let clone = guest.restore(state).unwrap();

    // Each save reads the first vCPU and then the second.
    let saves = [clone.save(), clone.save()];
    let readings = saves.iter().flat_map(|state| &state.vcpus).map(|vcpu| vcpu.msr(TSC).unwrap());
    let readings: Vec<u64> = readings.collect();
    assert!(readings.is_sorted(), "{readings:?}");
}

#[test]
fn a_machine_is_created_while_signals_arrive() {
    // This installs the handler of the signal.
    let _guest = Guest::boot();
    let creator = std::thread::spawn(|| {
        (0..20).try_for_each(|_| crate::vm::Vm::new(crate::memory::Ram::new(config())?).map(drop))
    });
    while !creator.is_finished() {
        let _ = pthread_kill(creator.as_pthread_t(), Signal::SIGUSR1);
        sleep(Duration::from_micros(100));
    }
    creator.join().unwrap().unwrap();
}

#[test]
fn no_port_access_is_lost_or_repeated_across_snapshots() {
    let mut guest = Guest::boot();
    guest.send(&"p".repeat(3000));
    let mut output = String::new();
    for _ in 0..25 {
        let state = guest.save();
        output += &guest.output();
        guest = guest.restore(state).unwrap();
        guest.machine.vcpus.resume();
        guest.wait_until(|more| !more.is_empty() || output.ends_with("OK 3000\n"));
    }
    guest.wait_until(|more| output.len() + more.len() >= answers(3000).len());
    assert_eq!(output + &guest.output(), answers(3000));
}

#[test]
fn thousands_of_pauses_lose_nothing_whether_it_works_or_halts() {
    let guest = Guest::boot();
    for round in 0..4000 {
        if round % 40 == 0 && round < 2000 {
            guest.send("w");
        }
        guest.machine.vcpus.pause().unwrap();
        guest.machine.vcpus.resume();
        // Lets the vCPU get into KVM_RUN, by a margin that varies.
        sleep(Duration::from_micros(round % 50));
    }
    guest.send("v");
    guest.wait_for("OK 51\n");
    assert_eq!(guest.output(), answers(51));
}

#[test]
fn a_capture_does_not_undo_a_pause_nor_a_resume_a_capture() {
    let guest = Guest::boot();
    let vcpus = &guest.machine.vcpus;
    vcpus.pause().unwrap();
    drop(vcpus.freeze().unwrap());
    assert_eq!(vcpus.activity(), crate::Activity::Paused);

    let frozen = vcpus.freeze().unwrap();
    vcpus.resume();
    assert_eq!(vcpus.activity(), crate::Activity::Frozen);
    guest.send("q");
    assert!(guest.exits.recv_timeout(Duration::from_millis(200)).is_err());
    drop(frozen);
    assert_eq!(guest.exits.recv().unwrap(), ExitRecord::exited(0, "the guest reset"));
}

#[test]
fn an_msr_that_kvm_refuses_is_named_unless_it_was_zero() {
    // IA32_MTRRCAP, which cannot be written.
    const READ_ONLY: u32 = 0xfe;
    let guest = Guest::boot();
    let with = |value| {
        let mut state = guest.save();
        state.vcpus[0].msrs.insert(5, (READ_ONLY, value));
        guest.restore(state)
    };
    assert_eq!(with(1).err().unwrap().to_string(), "KVM refused to write MSR 0xfe");
    assert_eq!(with(0).unwrap().save().vcpus[0].msrs.len(), guest.save().vcpus[0].msrs.len());
}

#[test]
fn a_host_need_not_have_an_msr_that_is_as_it_was_at_reset() {
    const SMBASE: u32 = 0x9e;
    const TSC_RATIO: u32 = 0xc000_0104;
    let guest = Guest::boot();
    let with = |smbase, ratio| {
        let mut state = guest.save();
        state.vcpus[0].msrs.retain(|msr| ![SMBASE, TSC_RATIO].contains(&msr.0));
        state.vcpus[0].msrs.extend([(SMBASE, smbase), (TSC_RATIO, ratio)]);
        state
    };
    let in_use = |state: MachineState| {
        [SMBASE, TSC_RATIO].map(|index| state.msrs_in_use().any(|it| it == index))
    };
    assert_eq!(in_use(with(0x3_0000, 1 << 32)), [false; 2]);
    assert_eq!(in_use(with(0x5_0000, 2 << 32)), [true; 2]);
    guest.restore(with(0x3_0000, 1 << 32)).unwrap();
}

#[test]
fn state_in_the_released_format_is_written_again_byte_for_byte() {
    let released = std::fs::read("../fuzz/corpus/state/seed-witness").unwrap();
    assert!(MachineState::decode(&released).unwrap().encode() == released);
}

#[test]
fn state_from_a_newer_mvm_is_refused_by_its_kind() {
    let saved = Guest::boot().save().encode();
    let refusal = |change: fn(&mut Parts)| {
        let mut parts: Parts = from_bytes(&saved).unwrap();
        change(&mut parts);
        MachineState::decode(&to_bytes(&parts)).err().unwrap().to_string()
    };
    let extra = |parts: &mut Parts| {
        parts.0.push_back(Part { kind: "gpu".into(), version: 1, data: Default::default() })
    };
    assert!(refusal(extra).contains("newer mvm (gpu, version 1)"));
    assert!(refusal(|parts| parts.0[2].version = 2).contains("newer mvm (vcpu, version 2)"));
    assert!(refusal(|parts| drop(parts.0.remove(3))).contains("lacks a vcpu part"));
    assert!((0..saved.len()).step_by(7).all(|len| MachineState::decode(&saved[..len]).is_err()));
}

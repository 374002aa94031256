//! Makes snapshots with a machine state that no command would write.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;

use mvm_store::{IfTaken, StoreConfig, StoreUrl, Stores};
use mvm_vmm::{BootProtocol, DeviceConfig, LazyMemory, Links, LoadRequest, MachineShape};
use mvm_vmm::{MachineState, Readiness, Setup, Source, VmFiles, Vmm};
use mvm_wire::{Fd, Process};

use super::{Host, MVM, TIMEOUT, witness};

/// Saves snapshot `s` again as `other`, as a host with another CPU would have written it.
pub fn forge(host: &Host, change: impl FnOnce(&mut MachineState)) {
    forge_as(host, "s", "other", change);
}

/// Saves the snapshot `from` of the host's own store again as `to`, with a changed machine state.
#[tokio::main(flavor = "current_thread")]
async fn forge_as<T>(
    host: &Host,
    from: &str,
    to: &str,
    change: impl FnOnce(&mut MachineState) -> T,
) -> T {
    let config = StoreConfig::from(StoreUrl::Dir(host.path("home/store")));
    let store = Stores::new(host.path("cache")).open(&config).await.unwrap();
    let mut manifest = store.find(&from.parse().unwrap()).await.unwrap().manifest;
    let mut state = MachineState::decode(&manifest.payload).unwrap();
    let result = change(&mut state);
    manifest.payload = state.encode().into();
    let draft = store.draft(to.parse().unwrap(), IfTaken::Replace).await.unwrap();
    draft.publish(manifest, None).await.unwrap();
    result
}

/// Saves the memory of the witness snapshot `from` as `to`, with a machine that claims to have an agent.
///
/// The daemon treats its clones as VMs that run an image, and no Linux has to boot for that. A real
/// clone starts at the witness's entry point, and its agent never answers. Returns the state of `from`.
pub fn forge_with_agent(host: &Host, from: &str, to: &str) -> MachineState {
    forge_as(host, from, to, |state| {
        let with_agent = state_with_agent(host, state);
        std::mem::replace(state, with_agent)
    })
}

/// The machine state of a snapshot in the host's own store.
pub fn saved_state(host: &Host, snapshot: &str) -> MachineState {
    forge_as(host, snapshot, "copy", |state| MachineState::decode(&state.encode()).unwrap())
}

/// Starts a VMM without a daemon, and prepares it for a machine of the same shape as `like`.
pub fn spawn_vmm(socket: &Path, like: &MachineState) -> (Setup, u32, Process) {
    let program = Path::new(MVM).with_file_name("mvm-vmm");
    let (setup, pid, process) = Setup::spawn(&program, Stdio::inherit()).unwrap();
    let scratch_file = || Fd::new(tempfile::tempfile().unwrap());
    let control = Fd::new(mvm_wire::bind(socket).unwrap());
    let files =
        VmFiles { control, console: scratch_file(), console_index: None, exit: scratch_file() };
    let shape = MachineShape {
        config: like.config,
        cpu: like.cpu.clone(),
        is_confined: false,
        options: Default::default(),
    };
    setup.prepare(&shape, &files).and_then(|()| setup.answer::<Readiness>()).unwrap();
    (setup, pid, process)
}

/// Has a real VMM build a machine of the same shape with an agent's devices, and saves it unstarted.
fn state_with_agent(host: &Host, like: &MachineState) -> MachineState {
    let socket = host.path("forge.sock");
    let (setup, _, process) = spawn_vmm(&socket, like);
    let source = Source::Boot {
        kernel: Fd::new(File::open(witness()).unwrap()),
        initrd: None,
        cmdline: String::new(),
        protocol: BootProtocol::default(),
        device_config: DeviceConfig { has_agent: true, ..DeviceConfig::default() },
    };
    let load = LoadRequest {
        source,
        disks: Vec::new(),
        drives: Vec::new(),
        fault_timeout: None,
        log: None,
    };
    setup.load(&load).and_then(|()| setup.answer::<Option<LazyMemory>>()).unwrap();
    setup.start(Links::default(), true).and_then(|()| setup.answer::<()>()).unwrap();

    let forked = Vmm::new(socket).fork(Vec::new()).unwrap();
    process.kill().unwrap();
    assert!(process.wait(TIMEOUT) && process.reap().is_some());
    MachineState::decode(&forked.state).unwrap()
}

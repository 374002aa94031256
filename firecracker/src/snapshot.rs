//! Snapshots as two files. The memory file is laid out as Firecracker's, and the state file is mvm's own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mvm_snapshotter::HostCpu;
use mvm_snapshotter::firecracker::is_same_place;
use mvm_store::{IfTaken, StagedFile};
use mvm_vmm::{Backing, CaptureRequest, Captured, MachineState, PAGE_SIZE, Source};
use mvm_wire::frame;
use serde::{Deserialize, Serialize};

use crate::machine::{Guest, Machine};
use crate::resources::{HugePages, Resources, open_regular};
use crate::uffd::PageHandler;

const MAGIC: &[u8] = b"mvmfcst1";
const VERSION: u32 = 1;
const MAX_STATE: u64 = 16 << 20;
/// The label under which the VMM keeps the last snapshot, so that a diff can follow it.
const LABEL: &str = "last";
const PAGES_AT_ONCE: u32 = 256;

/// The body of `PUT /snapshot/create`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    snapshot_type: Option<Kind>,
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum Kind {
    Full,
    Diff,
}

/// The body of `PUT /snapshot/load`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    snapshot_path: PathBuf,
    mem_file_path: Option<PathBuf>,
    mem_backend: Option<Backend>,
    #[serde(default)]
    pub resume_vm: bool,
    /// This field and the next have no effect, because mvm always tracks writes.
    #[serde(rename = "track_dirty_pages")]
    _track_dirty_pages: Option<bool>,
    #[serde(rename = "enable_diff_snapshots")]
    _enable_diff_snapshots: Option<bool>,
    network_overrides: Option<Vec<NetworkOverride>>,
    vsock_override: Option<VsockOverride>,
    clock_realtime: Option<bool>,
    huge_pages: Option<LoadPages>,
}

/// The size of a loaded VM's pages.
#[derive(Deserialize)]
enum LoadPages {
    Snapshot,
    #[serde(untagged)]
    Given(HugePages),
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum BackendType {
    File,
    Uffd,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    backend_type: BackendType,
    backend_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkOverride {
    iface_id: String,
    host_dev_name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VsockOverride {
    uds_path: PathBuf,
}

/// The content of a state file, between its magic word and its hash.
#[derive(Serialize, Deserialize)]
struct State {
    resources: Resources,
    /// An encoded `MachineState`.
    #[serde(with = "serde_bytes")]
    machine: Vec<u8>,
}

/// Writes a snapshot of a paused VM.
///
/// A diff is merged into the existing memory file, if that has the right size. A file that a
/// running VM was loaded from is never changed: a new file takes its name once that is complete.
pub fn create(machine: &Machine, resources: &Resources, request: &Create) -> Result<()> {
    let [snapshot_path, mem_file_path] = &[&request.snapshot_path, &request.mem_file_path]
        .map(|path| path.canonicalize().unwrap_or(path.clone()));
    ensure!(
        !is_same_place(snapshot_path, mem_file_path),
        "the state and the memory need a file each"
    );
    let (is_diff, bytes) = (
        request.snapshot_type == Some(Kind::Diff),
        resources.machine_config.config()?.memory_bytes(),
    );
    let state = StagedFile::new(snapshot_path, IfTaken::Replace)?;
    let (memory, staged) = open_memory(mem_file_path, bytes, is_diff)?;

    let capture_request = CaptureRequest {
        reads_frozen_base: false,
        since: is_diff.then(|| LABEL.to_owned()),
        hold: true,
        overlays: Vec::new(),
    };
    let (mut captured, capture) = machine.vmm.capture(capture_request)?;
    // The saved guest believes that its writes are done, so they must survive a power cut if the
    // snapshot does.
    machine.sync_drives().context("cannot sync a drive")?;
    let body = frame::encode(
        VERSION,
        &State { resources: resources.clone(), machine: std::mem::take(&mut captured.state) },
    )?;
    write_memory(&memory, captured, is_diff).with_context(|| unwritable(mem_file_path))?;
    // `place_all` syncs a staged file. A diff that was merged in place has none.
    if staged.is_none() {
        memory.sync_all().with_context(|| unwritable(mem_file_path))?;
    }
    let bytes = [MAGIC, &body, blake3::hash(&body).as_bytes()].concat();
    state.with(|mut file| file.write_all(&bytes))?;
    StagedFile::place_all(staged.into_iter().chain([state]).collect())?;
    Ok(capture.keep(LABEL)?)
}

/// Reads and checks a snapshot, and returns what a VMM needs to restore it.
pub fn open(request: &Load) -> Result<(Resources, Guest)> {
    let (backend, path) = match (&request.mem_file_path, &request.mem_backend) {
        (Some(path), None) => (BackendType::File, path),
        (None, Some(backend)) => (backend.backend_type, &backend.backend_path),
        _ => bail!("give one of mem_backend and mem_file_path"),
    };
    ensure!(request.clock_realtime != Some(true), "mvm does not support clock_realtime");
    let State { mut resources, machine } = read_state(&request.snapshot_path)?;
    let pages = &mut resources.machine_config.huge_pages;
    if let Some(LoadPages::Given(given)) = request.huge_pages {
        *pages = Some(given);
    }
    ensure!(
        backend == BackendType::Uffd || *pages != Some(HugePages::TwoMib),
        "a memory file cannot be mapped with huge_pages; use the Uffd backend, or give \"None\""
    );
    for NetworkOverride { iface_id, host_dev_name } in request.network_overrides.iter().flatten() {
        let found = resources.network_interfaces.iter_mut().find(|it| it.iface_id == *iface_id);
        found
            .with_context(|| format!("the snapshot has no network interface {iface_id:?}"))?
            .host_dev_name = host_dev_name.clone();
    }
    if let Some(VsockOverride { uds_path }) = &request.vsock_override {
        resources.vsock.as_mut().context("the snapshot has no vsock")?.uds_path = uds_path.clone();
    }

    let state = MachineState::decode(&machine)?;
    let incompatibilities = HostCpu::probe()?.incompatibilities(&state);
    ensure!(
        incompatibilities.is_empty(),
        "the snapshot was taken on another kind of CPU: {}",
        incompatibilities.join("; ")
    );
    if backend == BackendType::Uffd {
        let (source, page_handler) =
            (Source::RestoreExternally { state: machine }, PageHandler::connect(path)?);
        return Ok((resources, Guest { cpu: state.cpu, source, page_handler: Some(page_handler) }));
    }
    let file = open_regular(path)?;
    // The lock lasts as long as the VMM's mapping, and keeps `create` from merging a diff into this
    // file.
    file.lock_shared().with_context(|| format!("cannot lock {}", path.display()))?;
    let (own, wanted) = (file.metadata()?.len(), state.config.memory_bytes());
    ensure!(
        own == wanted,
        "{} has {own} bytes, and the snapshot's memory {wanted}",
        path.display()
    );
    let memory = Backing::frozen(&file, state.config.pages())?;
    let source = Source::Restore { state: machine, memory };
    Ok((resources, Guest { cpu: state.cpu, source, page_handler: None }))
}

fn read_state(path: &Path) -> Result<State> {
    let (mut bytes, name) = (Vec::new(), path.display());
    open_regular(path)?.take(MAX_STATE).read_to_end(&mut bytes)?;
    let rest = bytes.strip_prefix(MAGIC);
    let rest = rest.with_context(|| {
        format!("{name} is no state file of `mvm firecracker`, which cannot load Firecracker's")
    })?;
    let body = rest.split_last_chunk().filter(|(body, sum)| blake3::hash(body) == **sum);
    let (body, _): (_, &[u8; 32]) =
        body.with_context(|| format!("{name} is damaged, or cut off"))?;
    frame::read(VERSION, body).with_context(|| format!("cannot read {name}"))
}

/// Returns the file to write the memory into. If that is a new file, also returns the staged file
/// to give its name to afterwards.
fn open_memory(path: &Path, bytes: u64, is_diff: bool) -> Result<(File, Option<StagedFile<'_>>)> {
    let is_merged = is_diff && path.metadata().is_ok_and(|old| old.is_file() && old.len() == bytes);
    let old = is_merged.then(|| File::options().read(true).write(true).open(path)).transpose();
    let old = match old.with_context(|| unwritable(path))? {
        Some(old) if old.try_lock().is_ok() => return Ok((old, None)),
        other => other,
    };
    let staged = StagedFile::new(path, IfTaken::Replace)?;
    let file = staged.with(|mut file| {
        old.iter().try_for_each(|mut old| io::copy(&mut old, &mut file).map(drop))?;
        file.set_len(bytes).and_then(|()| file.try_clone())
    })?;
    Ok((file, Some(staged)))
}

/// Writes the captured pages at their offsets. In a diff a hole means no change, so the pages that
/// were freed are written as zeroes.
fn write_memory(
    file: &File,
    Captured { pages, stream, freed, .. }: Captured,
    is_diff: bool,
) -> Result<()> {
    let (mut stream, mut buffer): (File, _) = (stream.into_owned()?, Vec::new());
    let zeroes = freed.runs(PAGES_AT_ONCE).filter(|_| is_diff).map(|run| (run, false));
    for (run, is_sent) in pages.runs(PAGES_AT_ONCE).map(|run| (run, true)).chain(zeroes) {
        buffer.clear();
        buffer.resize(run.bytes(), 0);
        if is_sent {
            stream.read_exact(&mut buffer)?;
        }
        file.write_all_at(&buffer, u64::from(run.first) * PAGE_SIZE as u64)?;
    }
    Ok(())
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

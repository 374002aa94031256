//! A VM's folder, which is all that the next service needs in order to adopt it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_agent::stream::printable;
use mvm_store::MapRoot;
use mvm_uffd_handler::{Attachment, Region};
use mvm_vmm::{LazyMemory, LazyRegion, PageRange, VmFiles};
use mvm_wire::{ExitRecord, Fd, Process};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::Record;
use super::record_file::{self, Format};
use crate::error::{Error, Result};
use crate::record_key::RecordKey;

/// The folder's path, and the key for the record in it.
#[derive(Clone)]
pub(crate) struct VmDir(pub PathBuf, pub(super) Arc<RecordKey>);

impl VmDir {
    pub fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    pub fn console_log(&self) -> PathBuf {
        self.0.join("console.log")
    }

    pub fn network_log(&self) -> PathBuf {
        self.0.join("passt.log")
    }

    /// Exists while the service keeps the VM paused for lack of memory.
    pub(super) fn memory_pause_marker(&self) -> PathBuf {
        self.0.join("paused-for-memory")
    }

    fn vmm_log(&self) -> PathBuf {
        self.0.join("vmm.log")
    }

    fn exit_file(&self) -> PathBuf {
        self.0.join("exit")
    }

    fn record_file(&self) -> PathBuf {
        self.0.join("record.json")
    }

    /// Makes the folder, and returns the files for a new VMM and for its standard error.
    pub fn create(&self) -> Result<(VmFiles, File)> {
        fs::create_dir_all(&self.0).map_err(Error::file("create", &self.0))?;
        let socket = self.socket();
        let control = mvm_wire::bind(&socket).map_err(Error::file("listen on", &socket))?;
        let (console, exit) = (append(&self.console_log())?, append(&self.exit_file())?);
        let (control, console, exit) = (Fd::new(control), Fd::new(console), Fd::new(exit));
        Ok((VmFiles { control, console, exit }, append(&self.vmm_log())?))
    }

    /// Whatever is open in the folder stays so, and its socket goes with it.
    pub fn move_to(&self, target: &Self) -> Result<()> {
        fs::rename(&self.0, &target.0).map_err(Error::file("create", &target.0))
    }

    pub fn exchange(&self, other: &Self) -> Result<()> {
        let swapped =
            renameat2(AT_FDCWD, &self.0, AT_FDCWD, &other.0, RenameFlags::RENAME_EXCHANGE);
        swapped.map_err(io::Error::from).map_err(Error::file("replace", &self.0))
    }

    pub fn remove(&self) {
        // The record goes first, so that a crash leaves what adoption clears away.
        let _ = fs::remove_file(self.record_file());
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.0.display());
            }
            _ => {}
        }
    }

    /// Not synced: a record matters only while its VM runs, which a crash of the host ends.
    pub fn write_record(&self, record: &Record) -> Result<()> {
        let path = self.record_file();
        let write = || {
            let staged = path.with_extension("new");
            fs::write(&staged, record_file::encode(record, &self.1)?)?;
            fs::rename(staged, &path)
        };
        write().map_err(Error::file("write", &path))
    }

    pub(super) fn read_record(&self) -> io::Result<(Record, Format)> {
        record_file::decode(&fs::read(self.record_file())?, &self.1)
    }

    pub fn attachment(
        &self,
        record: &Record,
        memory: Option<LazyMemory>,
    ) -> Result<Option<Attachment>> {
        let descent = &record.descent;
        let (Some(store), Some(memory)) = (descent.store.clone(), memory) else { return Ok(None) };
        let maps = descent.layout.maps();
        let fits = |((_, map), at): (&(_, MapRoot), &LazyRegion)| at.covered.fits(map.pages());
        if maps.len() != memory.regions.len() || !maps.iter().zip(&memory.regions).all(fits) {
            return Err(Error::Launch("its VMM has other memory than it was given".to_owned()));
        }
        let regions = maps.into_iter().zip(memory.regions);
        let regions = regions.map(|((name, map), at)| Region {
            name,
            map,
            address: at.address,
            base: at.base,
            covered: at.covered.runs(u32::MAX).map(PageRange::numbers).collect(),
        });
        Ok(Some(Attachment {
            pid: record.pid,
            store,
            regions: regions.collect(),
            snapshot: descent.snapshot_id(),
            prefetch: descent.prefetch,
            fault_timeout: record.fault_timeout,
            uffd: memory.uffd,
            process: Process::open(record.pid).map_err(Error::system("open the VMM's process"))?,
            exit: Fd::new(append(&self.exit_file())?),
        }))
    }

    pub fn note_exit(&self, record: &ExitRecord) {
        // Without it the reason is less exact, and nothing else changes.
        let _ = append(&self.exit_file()).map(|file| record.append_to(&file));
    }

    /// Why the VM ended. `how` is what its parent saw, for when no one left a reason.
    pub fn exit_record(&self, how: Option<String>) -> ExitRecord {
        ExitRecord::first_in(&first_lines(&self.exit_file(), 1).concat()).unwrap_or_else(|| {
            let how = how.unwrap_or_else(|| "was killed, or the host restarted".to_owned());
            let words = first_lines(&self.vmm_log(), 2);
            let words =
                if words.is_empty() { String::new() } else { format!(" ({})", words.join(" ")) };
            let record = ExitRecord::failure(format!("its VMM {how}{words}"));
            self.note_exit(&record);
            record
        })
    }
}

/// For a file that a VMM can write, which may thus hold anything.
fn first_lines(path: &Path, count: usize) -> Vec<String> {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(16 << 10).read_to_end(&mut start));
    let text = String::from_utf8_lossy(&start);
    text.lines().filter(|line| !line.is_empty()).take(count).map(printable).collect()
}

fn append(path: &Path) -> Result<File> {
    OpenOptions::new().append(true).create(true).open(path).map_err(Error::file("open", path))
}

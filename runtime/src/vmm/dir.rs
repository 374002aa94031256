//! A VM's folder, which holds all that the next daemon needs in order to adopt the VM.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_agent::protocol::Network;
use mvm_api::Name;
use mvm_crypto::RecordKey;
use mvm_files::Durability;
use mvm_vmm::{LogFiles, VmFiles};
use mvm_wire::stream::printable;
use mvm_wire::{ExitRecord, Fd};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::record::Record;
use crate::record::file::{self, Format};

const SOCKET: &str = "control.sock";
const CONSOLE_LOG: &str = "console.log";
const CONSOLE_INDEX: &str = "console.index";
const NETWORK_LOG: &str = "passt.log";
const VMM_LOG: &str = "vmm.log";
const EXIT: &str = "exit";
const RECORD: &str = "record.json";
/// The VM's metadata, encrypted with the record key.
const METADATA: &str = "metadata";

/// A file whose existence tells the next daemon something about the VM.
#[derive(Clone, Copy)]
pub(crate) enum Marker {
    /// It is paused because the host is short of memory, and not by its user.
    MemoryPause,
    /// It is paused because it is about to go to sleep.
    FallingAsleep,
    /// It has been woken, and may still be paused, frozen or without its ports.
    Waking,
    /// A user has ended it, so its restart policy does not apply.
    Killed,
}

impl Marker {
    fn file_name(self) -> &'static str {
        match self {
            Self::MemoryPause => "paused-for-memory",
            Self::FallingAsleep => "falling-asleep",
            Self::Waking => "waking",
            Self::Killed => "killed",
        }
    }
}

/// An open VM folder.
///
/// The folder is renamed when its VM gets or loses a name, and another VM may then have the old path.
/// So its files are reached through the descriptor, which always leads to this VM's own.
pub(crate) struct VmDir {
    folder: File,
    location: Mutex<PathBuf>,
}

impl VmDir {
    pub fn open(path: PathBuf) -> Result<Self> {
        let folder = File::open(&path).map_err(Error::file("open", &path))?;
        Ok(Self { folder, location: Mutex::new(path) })
    }

    pub fn create(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path).map_err(Error::file("create", &path))?;
        Self::open(path.clone()).inspect_err(|_| drop(fs::remove_dir(path)))
    }

    /// Where the folder is now. Use it for messages, and for other processes.
    pub fn location(&self) -> PathBuf {
        self.location.lock().clone()
    }

    /// A path to the folder that stays right across renames. It works only in this process, and only
    /// while `self` lives.
    pub fn stable_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    /// The stable path of the VMM's control socket.
    pub fn socket(&self) -> PathBuf {
        self.stable_path().join(SOCKET)
    }

    /// Makes the files of a new VMM, and the log for its standard error.
    pub fn create_vmm_files(&self) -> Result<(VmFiles, File)> {
        let control = Fd::new(self.with_file("listen on", SOCKET, mvm_wire::bind)?);
        let (LogFiles { log, index }, exit) = (self.log_files()?, Fd::new(self.open_exit_file()?));
        let files = VmFiles { control, console: log, console_index: Some(index), exit };
        Ok((files, self.with_file("open", VMM_LOG, append)?))
    }

    pub fn open_console_log(&self) -> Result<File> {
        self.with_file("open", CONSOLE_LOG, |path| File::open(path))
    }

    /// Opens the log's index. A VMM before revision 3 has none.
    pub fn open_console_index(&self) -> Result<Option<File>> {
        self.with_file("open", CONSOLE_INDEX, |path| match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        })
    }

    /// Makes the log of `old`, the VM's earlier folder, this folder's too. Returns the files for
    /// `LoadRequest::log`. The VMM of `old` must have ended, since a log has one writer.
    pub fn inherit_log(&self, old: &Self) -> Result<LogFiles> {
        for name in [CONSOLE_LOG, CONSOLE_INDEX] {
            let source = old.stable_path().join(name);
            if source.exists() {
                self.with_file("link", name, |own| {
                    fs::remove_file(own).and_then(|()| fs::hard_link(source, own))
                })?;
            }
        }
        self.log_files()
    }

    fn log_files(&self) -> Result<LogFiles> {
        let open = |name| self.with_file("open", name, append).map(Fd::new);
        Ok(LogFiles { log: open(CONSOLE_LOG)?, index: open(CONSOLE_INDEX)? })
    }

    pub fn create_network_log(&self) -> Result<File> {
        self.with_file("create", NETWORK_LOG, |path| File::create(path))
    }

    pub fn open_exit_file(&self) -> Result<File> {
        self.with_file("open", EXIT, append)
    }

    pub fn move_to(&self, target: PathBuf) -> Result<()> {
        let mut location = self.location.lock();
        fs::rename(&*location, &target).map_err(Error::file("create", &target))?;
        *location = target;
        Ok(())
    }

    /// Swaps the places of two folders in one step, so that neither path is ever missing.
    pub fn exchange(&self, other: &Self) -> Result<()> {
        let (own, theirs) = (self.location(), other.location());
        mvm_files::exchange(&own, &theirs).map_err(Error::file("replace", &own))?;
        *self.location.lock() = theirs;
        *other.location.lock() = own;
        Ok(())
    }

    /// Deletes the folder. Call it at most once, since another VM may get its path afterwards.
    pub fn remove(&self) {
        // The record goes first, because adoption clears away a folder that has none.
        let _ = fs::remove_file(self.stable_path().join(RECORD));
        let location = self.location();
        // A task that has just seen the VM end may add its exit file or a marker meanwhile. Once the
        // folder is gone, such writes fail.
        while let Err(error) = fs::remove_dir_all(&location) {
            match error.kind() {
                io::ErrorKind::DirectoryNotEmpty => {}
                io::ErrorKind::NotFound => return,
                _ => return tracing::warn!("cannot remove {}: {error}", location.display()),
            }
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    /// The write is not synced. Use it while a power cut would end the VM and leave nothing of it.
    pub fn write_record(&self, record: &Record, key: &RecordKey) -> Result<()> {
        self.write_record_as(record, key, Durability::Unsynced)
    }

    pub fn write_record_as(
        &self,
        record: &Record,
        key: &RecordKey,
        durability: Durability,
    ) -> Result<()> {
        self.with_file("write", RECORD, |path| {
            mvm_files::replace(path, &file::encode(record, key)?, durability)
        })
    }

    /// Whether the record has any content. A power cut can leave one that was never synced empty.
    pub fn has_record(&self) -> bool {
        self.stable_path().join(RECORD).metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Keeps the VM's metadata, if it has any, for its next process.
    pub fn write_metadata(
        &self,
        metadata: &[u8],
        key: &RecordKey,
        durability: Durability,
    ) -> Result<()> {
        if metadata.is_empty() {
            return Ok(());
        }
        let text = BASE64_STANDARD.encode(metadata);
        self.with_file("write", METADATA, |path| key.write_file(path, &text, durability))
    }

    pub fn read_metadata(&self, key: &RecordKey) -> Result<Vec<u8>> {
        self.with_file("read", METADATA, |path| match key.read_file::<String>(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            text => BASE64_STANDARD.decode(text?).map_err(io::Error::other),
        })
    }

    /// Links those files of `old` into this folder whose names are wanted.
    pub fn link_files(&self, old: &Self, is_wanted: fn(&str) -> bool) -> Result<()> {
        let entries = old.with_file("list", "", |path| fs::read_dir(path))?.flatten();
        for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
            if is_wanted(&name) {
                self.with_file("link", &name, |own| {
                    fs::hard_link(old.stable_path().join(&name), own)
                })?;
            }
        }
        Ok(())
    }

    /// Makes the names in the folder durable.
    pub fn sync(&self) -> io::Result<()> {
        self.folder.sync_all()
    }

    /// Makes the folder, its own name, and what it says of the VM durable.
    pub fn sync_all(&self) -> Result<()> {
        for name in [RECORD, METADATA, EXIT, "", ".."] {
            self.with_file("sync", name, |path| match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                file => file?.sync_all(),
            })?;
        }
        Ok(())
    }

    pub fn read_record(&self, key: &RecordKey) -> io::Result<(Record, Format)> {
        file::decode(&fs::read(self.stable_path().join(RECORD))?, key)
    }

    pub fn has_marker(&self, marker: Marker) -> bool {
        self.stable_path().join(marker.file_name()).exists()
    }

    /// If the marker cannot be written, the next daemon leaves a paused VM paused until its user
    /// resumes it, and restarts a killed one.
    pub fn set_marker(&self, marker: Marker, is_set: bool) {
        let path = self.stable_path().join(marker.file_name());
        let _ = if is_set { fs::write(path, []) } else { fs::remove_file(path) };
    }

    /// Sets `Marker::Waking`, with the settings that the guest's network is to get.
    pub fn begin_wake(&self, network: Option<&Network>) -> Result<()> {
        let write = |path: &Path| fs::write(path, serde_json::to_vec(&network)?);
        self.with_file("write", Marker::Waking.file_name(), write)
    }

    /// What `begin_wake` was given, if that wake has not finished.
    pub fn unfinished_wake(&self) -> Option<Option<Network>> {
        let bytes = fs::read(self.stable_path().join(Marker::Waking.file_name())).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    /// Appends to the exit file. If that fails, the VM's exit reason is only less exact.
    pub fn note_exit(&self, record: &ExitRecord) {
        let _ = self.open_exit_file().map(|file| record.append_to(&file));
    }

    /// Why the VM ended. `wait_status` describes how its process ended, if this daemon was its parent.
    /// That and the VMM's log stand in for a reason if nobody has written one.
    pub fn exit_record(&self, wait_status: Option<String>) -> ExitRecord {
        ExitRecord::first_in(&self.first_lines(EXIT, 1).concat()).unwrap_or_else(|| {
            let how = wait_status.unwrap_or_else(|| "was killed, or the host restarted".to_owned());
            let log = self.first_lines(VMM_LOG, 2);
            let log = if log.is_empty() { String::new() } else { format!(" ({})", log.join(" ")) };
            let record = ExitRecord::failure(format!("its VMM {how}{log}"));
            self.note_exit(&record);
            record
        })
    }

    /// Reads the start of a file that the VMM can write, and that may therefore hold anything.
    fn first_lines(&self, name: &str, count: usize) -> Vec<String> {
        let mut start = Vec::new();
        let file = File::open(self.stable_path().join(name));
        let _ = file.and_then(|file| file.take(16 << 10).read_to_end(&mut start));
        let text = String::from_utf8_lossy(&start);
        text.lines().filter(|line| !line.is_empty()).take(count).map(printable).collect()
    }

    /// Runs `work` on the stable path of a file. An error names the file by its ordinary path.
    fn with_file<T>(
        &self,
        action: &'static str,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        let result = work(&self.stable_path().join(name));
        result.map_err(|cause| Error::File { action, path: self.location().join(name), cause })
    }
}

fn append(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).open(path)
}

/// A name for a VM or its folder: `stem`, a hyphen, and so many random hex digits, at most 16.
pub(crate) fn random_name(stem: &str, digits: usize) -> Result<Name> {
    let random = getrandom::u64().map_err(io::Error::from).map_err(Error::system("pick a name"))?;
    let suffix = &format!("{random:016x}")[..digits];
    Ok(format!("{stem:.*}-{suffix}", Name::MAX_LEN - 1 - digits).parse()?)
}

//! Packs a server as a disk for Nanos, a unikernel that runs one Linux program unchanged.

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Server, Testbed};
use crate::Lab;
use crate::child::ChildProcess;

/// The room that the workloads have for their files, beyond `--size`.
const SPARE_MIB: u64 = 256;

pub struct Nanos {
    pub kernel: PathBuf,
    /// Nanos takes only a disk that has a boot loader for its root.
    loader: PathBuf,
    mkfs: PathBuf,
}

impl Nanos {
    /// Fails unless `--nanos` names a folder with the kernel and the tool that makes its disks.
    pub fn find(testbed: &Testbed) -> Result<Self> {
        let folder = path::absolute(testbed.args.nanos.as_ref().context("it needs --nanos")?)?;
        ensure!(
            testbed.context.lab == Lab::NotNeeded,
            "this host's KVM cannot boot Nanos; use `mvm lab`"
        );
        let files = ["kernel.img", "boot.img", "mkfs"].map(|name| folder.join(name));
        for file in &files {
            ensure!(file.is_file(), "there is no {}", file.display());
        }
        let [kernel, loader, mkfs] = files;
        Ok(Self { kernel, loader, mkfs })
    }

    /// Writes a disk that has the root file system and runs `server` on `port`, and returns its path.
    pub fn make_disk(&self, testbed: &Testbed, server: &Server, port: u16) -> Result<PathBuf> {
        let [disk, manifest, log] = ["img", "manifest", "log"]
            .map(|extension| testbed.folder.join(server.name).with_extension(extension));
        let (program, arguments) = (&server.command[0], server.command.join("\" \""));
        let files = children(&testbed.root.folder)?;
        // A guest without an agent is reached at its own address, and not on its loopback.
        let text = format!(
            r#"({files} program:"{program}" arguments:["{arguments}" {port}] environment:(ADDRESS:0.0.0.0))"#
        );
        fs::write(&manifest, text)?;
        let size = format!("{}m", SPARE_MIB + (testbed.args.size >> 20));
        let mut command = Command::new(&self.mkfs);
        command.arg("-b").arg(&self.loader).arg("-k").arg(&self.kernel);
        command.args(["-s", &size]).arg(&disk).stdin(File::open(manifest)?);
        let mut mkfs = ChildProcess::start(command.stdout(File::create(&log)?), log)?;
        let status = testbed.timeouts.wait_limit.poll_until(|| Ok(mkfs.child.try_wait()?))?;
        ensure!(status.success(), "mkfs failed: {} ({status})", mkfs.last_log_line());
        Ok(disk)
    }
}

/// Describes the contents of `folder` in the syntax of a manifest, whose strings are quoted as Rust's are.
fn children(folder: &Path) -> Result<String> {
    let describe = |entry: fs::DirEntry| {
        let (name, path) = (entry.file_name(), entry.path());
        let node =
            if path.is_dir() { children(&path)? } else { format!("contents:(host:{path:?})") };
        anyhow::Ok(format!("{name:?}:({node})"))
    };
    let nodes = fs::read_dir(folder)?.map(|entry| describe(entry?)).collect::<Result<Vec<_>>>()?;
    Ok(format!("children:({})", nodes.join(" ")))
}

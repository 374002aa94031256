//! `mvm demo`: prepares a small Linux guest, and runs the demo's steps on this host or in the lab.
//! It uses a temporary home with its own daemon, and removes both afterwards.

mod steps;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_daemon::Home;
use mvm_lab::Lab;
use mvm_linux::{Initramfs, Kernel};
use mvm_vmm::CpuModel;
use tokio::task::spawn_blocking;

use super::{serve, success, termination_signal};
use crate::daemon;
use crate::output::Output;
use crate::store_choice::StoreChoice;
use mvm_api::Shutdown;

const KERNEL: &str = "kernel";
const INITRD: &str = "initrd";
const LAB_MEMORY: u64 = 2 << 30;

pub async fn run(out: Output, prepared: Option<PathBuf>) -> Result<ExitCode> {
    let interrupted = termination_signal()?;
    let folder = tempfile::Builder::new().prefix("mvm-demo-").tempdir()?;
    let home = Home::at(&folder.path().join("home"));
    let client = daemon::client(&home, &StoreChoice::default());
    let demo = async {
        if let Some(files) = &prepared {
            return steps::run(&client, out, files).await.map(success);
        }
        prepare(out, folder.path())?;
        match reason_for_lab() {
            None => steps::run(&client, out, folder.path()).await.map(success),
            Some(reason) => {
                out.commentary(format!("{reason}, so the demo runs in the lab."))?;
                out.commentary("The lab is an emulated host: expect it to be tens of times slower than a real one.")?;
                in_lab(out, folder.path()).await
            }
        }
    };
    let result = tokio::select! {
        result = demo => result,
        status = interrupted => Ok(status),
    };
    let stopped =
        serve::stop(&home, &StoreChoice::default(), &Shutdown { keep_vms: false, discard: true })
            .await;
    result.and_then(|status| stopped.map(|()| status))
}

/// Writes the guest's kernel and initramfs into `folder`. The kernel is unpacked here, because that
/// would take many times as long in the lab.
fn prepare(out: Output, folder: &Path) -> Result<()> {
    let kernel = Kernel::find()?;
    out.commentary(format!("The guest is Linux {} with busybox.", kernel.release))?;
    let write = || -> Result<()> {
        match mvm_linux::cached_elf(&File::open(&kernel.image)?, folder)? {
            Some(elf) => fs::rename(elf, folder.join(KERNEL))?,
            None => drop(fs::copy(&kernel.image, folder.join(KERNEL))?),
        }
        let initramfs = Initramfs::with_busybox(include_str!("init.sh"))?;
        Ok(initramfs.write_to(BufWriter::new(File::create(folder.join(INITRD))?))?)
    };
    write().with_context(|| format!("cannot prepare the guest in {}", folder.display()))
}

/// Returns why this host cannot run the demo itself, or `None` if it can.
fn reason_for_lab() -> Option<&'static str> {
    if !mvm_lab::kvm_boots_linux() {
        Some("This host's KVM cannot boot Linux (it has no VT-x or SVM)")
    } else if CpuModel::of_host().is_err() || mvm_vmm::check_userfaultfd().is_err() {
        Some("You have no access to KVM or userfaultfd here (see `mvm doctor`)")
    } else {
        None
    }
}

/// Runs `mvm demo` again inside the lab, on the files that are already prepared.
async fn in_lab(out: Output, files: &Path) -> Result<ExitCode> {
    let program = env::current_exe()?;
    let mut command: Vec<OsString> = vec![program.clone().into(), "demo".into()];
    command.extend(["--prepared".into(), files.into()]);
    command.extend(out.json.then(|| "--json".into()));
    let lab = Lab {
        published: Default::default(),
        program,
        memory_bytes: LAB_MEMORY,
        shares: Vec::new(),
        forwards: [].into(),
        has_xsave: false,
    };
    Ok(spawn_blocking(move || lab.run(command)).await??.into())
}

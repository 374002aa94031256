//! Chooses the Linux kernel that a benchmark boots under both mvm and Firecracker.

use std::fs::File;
use std::path::{self, Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};

use crate::{Context, Lab};

/// These keep a guest from the instructions that the lab gets wrong.
const LAB_CMDLINE: &str = "noxsave clearcpuid=141";

/// A kernel in a form that both VMMs load.
pub struct LinuxKernel {
    /// The file that was chosen.
    pub image: PathBuf,
    /// That file, or what it unpacks to if it is a bzImage.
    pub elf: PathBuf,
    /// The kernel arguments that suit this host.
    pub cmdline: String,
}

impl LinuxKernel {
    /// Takes the user's `own` kernel, or else the distribution's. It may unpack it into `folder`.
    pub fn find(own: Option<&Path>, context: &Context, folder: &Path) -> Result<Self> {
        ensure!(
            context.lab == Lab::NotNeeded,
            "this host's KVM cannot boot Linux; run this under `mvm lab --xsave`"
        );
        let image = match own {
            Some(own) => path::absolute(own).context("--kernel is no path")?,
            None => context.kernel.clone().map_err(|reason| anyhow!(reason))?,
        };
        let file =
            File::open(&image).with_context(|| format!("cannot open {}", image.display()))?;
        let unpacked = mvm_linux::cached_elf(&file, &folder.join("kernels"));
        let unpacked = unpacked.with_context(|| format!("cannot unpack {}", image.display()))?;
        Ok(Self {
            elf: unpacked.unwrap_or_else(|| image.clone()),
            image,
            cmdline: if context.is_emulated {
                format!("quiet {LAB_CMDLINE}")
            } else {
                "quiet".into()
            },
        })
    }

    /// The kernel's name in a report.
    pub fn name(&self) -> String {
        self.image.file_name().unwrap_or_default().display().to_string()
    }
}

//! Describes the machine on which a benchmark ran, since a figure means little without it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, thread};

use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Host {
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    pub kvm_module: Option<&'static str>,
    pub is_emulated: bool,
    pub mvm_version: String,
    pub firecracker_version: Option<String>,
    /// The versions of the other programs that took part.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tools: BTreeMap<&'static str, String>,
}

impl Host {
    pub fn describe(
        is_emulated: bool,
        mvm_version: String,
        firecracker_version: Option<String>,
    ) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let is_loaded = |module: &&str| Path::new("/sys/module").join(module).exists();
        Self {
            cpu: model.map_or("unknown CPU", |(_, name)| name.trim()).to_owned(),
            cores: thread::available_parallelism().map_or(1, usize::from),
            kernel: nix::sys::utsname::uname()
                .map(|names| names.release().display().to_string())
                .unwrap_or_default(),
            kvm_module: ["kvm_pvm", "kvm_intel", "kvm_amd"].into_iter().find(is_loaded),
            is_emulated,
            mvm_version,
            firecracker_version,
            tools: BTreeMap::new(),
        }
    }

    pub fn versions(&self) -> String {
        let firecracker = self.firecracker_version.iter().map(|version| (&"Firecracker", version));
        let others = firecracker.chain(&self.tools).map(|(name, it)| format!(", {name} {it}"));
        format!("mvm {}{}", self.mvm_version, others.collect::<String>())
    }

    pub fn summary(&self) -> String {
        let Self { cpu, cores, kernel, .. } = self;
        let (plural, module) =
            (if *cores == 1 { "" } else { "s" }, self.kvm_module.unwrap_or("KVM"));
        let emulated = if self.is_emulated { "EMULATED: " } else { "" };
        format!("{emulated}{cpu}, {cores} core{plural}, Linux {kernel}, {module}")
    }
}

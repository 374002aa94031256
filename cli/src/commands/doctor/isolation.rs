//! The checks of `mvm doctor` on how well guests are isolated: the VMM's sandbox, and side
//! channels.

use std::path::Path;
use std::{env, fs};

use anyhow::{Result, ensure};
use mvm_daemon::{Config, Home};
use mvm_vmm::Protection;

use super::Check;
use super::Status::Warning;
use crate::commands::vm::protections;

pub(super) fn checks() -> [Check; 5] {
    let root = Path::new("/");
    [
        Check::of(
            "confinement",
            confinement(),
            Warning,
            "for guests that you distrust, leave `confine` on, and run mvm as root with Landlock and cgroup v2",
        ),
        Check::of(
            "smt",
            smt(root),
            Warning,
            "for guests that distrust each other, boot with `nosmt`",
        ),
        Check::of("ksm", ksm(root), Warning, "write 2 to /sys/kernel/mm/ksm/run"),
        Check::of("swap", swap(root), Warning, "`sudo swapoff -a`, or encrypt it"),
        Check::of(
            "mitigations",
            mitigations(root),
            Warning,
            "update the kernel and the microcode, and boot without `mitigations=off`",
        ),
    ]
}

/// Starts a trial VMM, and fails if any layer of its sandbox is missing on this host.
fn confinement() -> Result<String> {
    let config = Config::load(&Home::from_env()?)?;
    ensure!(config.host.confine, "config.toml has turned it off");
    let mut present = mvm_vmm::try_confinement(&env::current_exe()?.with_file_name("mvm-vmm"))?;
    let cgroups = mvm_runtime::check_cgroups(&config.host.cgroup);
    present.extend(cgroups.is_ok().then_some(Protection::Cgroup));
    let absent: Vec<_> = Protection::ALL.into_iter().filter(|it| !present.contains(it)).collect();
    let why = cgroups.err().map(|why| format!(" ({why})")).unwrap_or_default();
    ensure!(absent.is_empty(), "{}; without {}{why}", protections(&present), protections(&absent));
    Ok(protections(&present))
}

/// Reads a kernel setting. A kernel without the feature has no such file, which reads as empty.
fn read(root: &Path, path: &str) -> String {
    fs::read_to_string(root.join(path)).unwrap_or_default().trim().to_owned()
}

fn smt(root: &Path) -> Result<String> {
    let is_on = read(root, "sys/devices/system/cpu/smt/active") == "1";
    ensure!(!is_on, "on, so two guests may share a core");
    Ok("off".to_owned())
}

fn ksm(root: &Path) -> Result<String> {
    let is_on = read(root, "sys/kernel/mm/ksm/run") == "1";
    ensure!(!is_on, "on, though mvm offers it no memory");
    Ok("off".to_owned())
}

fn swap(root: &Path) -> Result<String> {
    let table = read(root, "proc/swaps");
    let areas: Vec<&str> =
        table.lines().skip(1).filter_map(|it| it.split_whitespace().next()).collect();
    ensure!(areas.is_empty(), "guests' memory may be written to {}", areas.join(", "));
    Ok("off".to_owned())
}

fn mitigations(root: &Path) -> Result<String> {
    let entries = fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities"));
    let flaws: Vec<_> = entries.into_iter().flatten().flatten().collect();
    ensure!(!flaws.is_empty(), "the kernel does not report them");
    // SMT has its own check, so "SMT vulnerable" does not count here.
    let is_vulnerable =
        |state: String| state.replace("SMT vulnerable", "").to_lowercase().contains("vulnerable");
    let open = flaws.iter().filter(|flaw| fs::read_to_string(flaw.path()).is_ok_and(is_vulnerable));
    let mut open: Vec<String> = open.map(|flaw| flaw.file_name().display().to_string()).collect();
    open.sort();
    ensure!(open.is_empty(), "the kernel reports as vulnerable: {}", open.join(", "));
    Ok(format!("none of the {} flaws that the kernel knows is open", flaws.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_channel_setting_is_read_both_ways() {
        const FLAWS: &str = "sys/devices/system/cpu/vulnerabilities";
        let root = tempfile::tempdir().unwrap();
        let findings = |on: &str, swaps: &str, flaw: &str| {
            for (path, text) in [
                ("sys/devices/system/cpu/smt/active", on),
                ("sys/kernel/mm/ksm/run", on),
                ("proc/swaps", &format!("Filename Type Size\n{swaps}")),
                (&format!("{FLAWS}/mds"), "Mitigation: Clear CPU buffers; SMT vulnerable\n"),
                (&format!("{FLAWS}/spectre_v2"), flaw),
            ] {
                let path = root.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, text)).unwrap();
            }
            [smt, ksm, swap, mitigations]
                .map(|check| check(root.path()).err().map(|it| it.to_string()))
        };
        assert_eq!(findings("0\n", "", "Not affected\n"), [None, None, None, None]);
        let bad =
            findings("1\n", "/swapfile file 100\n", "Mitigation: Retpolines; BHI: Vulnerable\n");
        let [_, _, swap, flaws] = bad.map(Option::unwrap);
        assert!(swap.ends_with("to /swapfile") && flaws.ends_with("vulnerable: spectre_v2"));
    }
}

//! Makes the VM's cgroups, and moves this process into them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Options;

/// Each setting's cgroup is `PARENT/ID` in its controller's hierarchy. With version 2 and no setting, the
/// process joins the parent itself, if that exists.
pub(crate) fn join(options: &Options, program_name: &str) -> Result<()> {
    let parent = options.parent_cgroup.as_deref().unwrap_or(program_name.as_ref());
    let (is_v2, mut joined) = (options.cgroup_version == 2, BTreeSet::new());
    for (file, value) in &options.cgroups {
        let controller = file.split('.').next().unwrap_or_default();
        let mut folder = hierarchy(controller, is_v2)?;
        for name in parent.join(&options.id).iter() {
            // The files named `cgroup.*` belong to no controller.
            if is_v2 && controller != "cgroup" {
                write(&folder, "cgroup.subtree_control", &format!("+{controller}"))?;
            }
            let above = folder.clone();
            folder.push(name);
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            if !is_v2 && controller == "cpuset" {
                inherit_cpuset(&above, &folder)?;
            }
        }
        write(&folder, file, value)?;
        joined.insert(folder);
    }
    if is_v2 && joined.is_empty() {
        joined.extend(Some(hierarchy("", is_v2)?.join(parent)).filter(|folder| folder.is_dir()));
    }
    joined.iter().try_for_each(|folder| write(folder, "cgroup.procs", "0"))
}

/// Where the hierarchy that has `controller` is mounted.
fn hierarchy(controller: &str, is_v2: bool) -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/mounts").context("cannot read /proc/mounts")?;
    let found = mounts.lines().find_map(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, path, "cgroup2", ..] if is_v2 => Some(path.into()),
        [_, path, "cgroup", flags, ..] if !is_v2 && flags.split(',').any(|it| it == controller) => {
            Some(path.into())
        }
        _ => None,
    });
    found.with_context(|| match is_v2 {
        true => "no cgroup hierarchy of version 2 is mounted".to_owned(),
        false => {
            format!("no cgroup hierarchy of version 1 has {controller}; try --cgroup-version 2")
        }
    })
}

/// In version 1 a new cpuset is empty, and takes no process until it has CPUs and memory nodes.
fn inherit_cpuset(parent: &Path, child: &Path) -> Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if fs::read_to_string(child.join(file))?.trim().is_empty() {
            write(child, file, &fs::read_to_string(parent.join(file))?)?;
        }
    }
    Ok(())
}

fn write(folder: &Path, file: &str, value: &str) -> Result<()> {
    let path = folder.join(file);
    fs::write(&path, value).with_context(|| format!("cannot write {value:?} to {}", path.display()))
}

//! The cgroup that holds all of the workload's processes. It is the root of the workload's cgroup
//! namespace, so the workload can neither leave it, nor move the agent into it, nor thaw it.

use std::fs::{self, File};
use std::io::{self, Write};

use super::mounts::{DATA_ONLY, mount_new};
use crate::Context;

const ROOT: &str = "/sys/fs/cgroup";
pub(super) const WORKLOAD: &str = "/sys/fs/cgroup/workload";

/// Mounts the cgroup file system for the agent, and creates the workload's cgroup with every
/// controller available to it.
pub(super) fn create() -> io::Result<()> {
    let mount = |options| mount_new("cgroup", ROOT, "cgroup2", DATA_ONLY, options);
    // Without `favordynmods`, which came with Linux 6.0, each `exec` waits for an RCU grace period.
    mount("nsdelegate,favordynmods").or_else(|_| mount("nsdelegate"))?;
    for controller in fs::read_to_string(format!("{ROOT}/cgroup.controllers"))?.split_whitespace() {
        fs::write(format!("{ROOT}/cgroup.subtree_control"), format!("+{controller}"))
            .context(format_args!("enable the {controller} controller"))?;
    }
    fs::create_dir(WORKLOAD)
}

/// The open `cgroup.procs` files through which a new process joins the workload, in the order in
/// which it tries them.
pub(super) struct CgroupProcs(Vec<File>);

impl CgroupProcs {
    /// Opens the workload's cgroup, and that of its PID 1. Once an init system has enabled
    /// controllers for its children, the former can hold no process, and runc uses the latter too.
    pub fn open(first_pid: Option<i32>) -> io::Result<Self> {
        let open =
            |cgroup: &str| File::options().write(true).open(format!("{cgroup}/cgroup.procs"));
        let of_first = first_pid.and_then(|pid| {
            let list = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
            let path = list.lines().find_map(|line| line.strip_prefix("0::"))?;
            Some(format!("{ROOT}{path}")).filter(|it| it != WORKLOAD).and_then(|it| open(&it).ok())
        });
        let own = open(WORKLOAD).context("open the workload's cgroup")?;
        Ok(Self([own].into_iter().chain(of_first).collect()))
    }

    /// Moves the calling process. It does not allocate, so a child can call it before its `exec`.
    pub fn enter(&self) -> io::Result<()> {
        let mut entered = Ok(());
        for mut file in &self.0 {
            entered = file.write_all(b"0");
            if entered.is_ok() {
                break;
            }
        }
        entered
    }
}

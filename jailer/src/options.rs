//! The jailer's command line. Doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::path::{Component, PathBuf};

use clap::Args;
use nix::sys::resource::Resource;

#[derive(Args)]
pub struct Options {
    /// The VM's id: up to 64 letters, digits and hyphens
    #[arg(long, value_parser = parse_id)]
    pub(crate) id: String,
    /// mvm, a link to it, or a static build of Firecracker
    #[arg(long, value_name = "FILE")]
    pub(crate) exec_file: PathBuf,
    /// The user that the program runs as
    #[arg(long)]
    pub(crate) uid: u32,
    /// Its group
    #[arg(long)]
    pub(crate) gid: u32,
    /// The jail is PROGRAM/ID/root in this folder
    #[arg(long, value_name = "DIR", default_value = "/srv/jailer")]
    pub(crate) chroot_base_dir: PathBuf,
    /// Join this network namespace
    #[arg(long, value_name = "FILE")]
    pub(crate) netns: Option<PathBuf>,
    /// Run it in a session of its own, with /dev/null as its streams, and return
    #[arg(long)]
    pub(crate) daemonize: bool,
    /// Run it in a PID namespace of its own, and return
    #[arg(long)]
    pub(crate) new_pid_ns: bool,
    /// Set a file of the VM's cgroup, like cpu.shares=10; may be repeated
    #[arg(long = "cgroup", value_name = "FILE=VALUE", value_parser = parse_cgroup)]
    pub(crate) cgroups: Vec<(String, String)>,
    /// Which hierarchy the cgroups are in
    #[arg(long, value_name = "1|2", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    pub(crate) cgroup_version: u8,
    /// The cgroup in which the VM's is made [default: the program's name]
    #[arg(long, value_name = "PATH", value_parser = parse_parent)]
    pub(crate) parent_cgroup: Option<PathBuf>,
    /// Limit fsize or no-file; may be repeated [default: no-file=2048]
    #[arg(long = "resource-limit", value_name = "NAME=N", value_parser = parse_limit)]
    pub(crate) resource_limits: Vec<(Resource, u64)>,
    /// The program's flags, whose paths lie in the jail
    #[arg(last = true, value_name = "FLAG")]
    pub(crate) arguments: Vec<OsString>,
}

fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
    let id = (is_plain && (1..=64).contains(&text.len())).then(|| text.to_owned());
    id.ok_or("it has 1 to 64 letters, digits and hyphens")
}

fn parse_cgroup(text: &str) -> Result<(String, String), &'static str> {
    let is_file = |name: &str| name.find('.').is_some_and(|dot| dot > 0) && !name.contains('/');
    let pair = text.split_once('=').filter(|(file, value)| is_file(file) && !value.is_empty());
    pair.map(|(file, value)| (file.to_owned(), value.to_owned()))
        .ok_or("write it like cpu.shares=10")
}

fn parse_parent(text: &str) -> Result<PathBuf, &'static str> {
    let is_inside = |path: &PathBuf| path.components().all(|it| matches!(it, Component::Normal(_)));
    Some(text.into()).filter(is_inside).ok_or("give a relative path without . or ..")
}

fn parse_limit(text: &str) -> Result<(Resource, u64), &'static str> {
    match text.split_once('=').map(|(name, limit)| (name, limit.parse())) {
        Some(("fsize", Ok(limit))) => Ok((Resource::RLIMIT_FSIZE, limit)),
        Some(("no-file", Ok(limit))) => Ok((Resource::RLIMIT_NOFILE, limit)),
        _ => Err("write it like fsize=250000000 or no-file=1024"),
    }
}

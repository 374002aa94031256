//! A machine to install things on: this one's files under layers in memory, with processes and a
//! network of its own. Making one takes root, and nothing of it is left afterwards.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use crate::support::*;

/// Its first process. When its input closes, it ends and takes all the others along.
const INIT: &str = r#"
    mount -t tmpfs run /run
    ip link set lo up
    echo ready
    while read -r line; do eval "$line"; done
"#;

const OVERLAY: &str = r#"
    layer=$(mktemp -d /run/layer.XXXXXX)
    mkdir "$layer/upper" "$layer/work"
    cd "$1"
    mount -t overlay -o "lowerdir=.,upperdir=$layer/upper,workdir=$layer/work" layer "$1"
"#;

/// As a `Host`, it runs the `mvm` that has been installed on it, with the home `/var/lib/mvm`.
pub struct Machine {
    host: Host,
    holder: Child,
}

impl Machine {
    pub fn new() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "this test makes namespaces, which takes root");
        let mut holder = Command::new("unshare")
            .args(["--mount", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"])
            .args(["bash", "-ec", INIT])
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let ready = BufReader::new(holder.stdout.as_mut().unwrap()).lines().next();
        assert_eq!(ready.unwrap().unwrap(), "ready");

        let mut host = Host::new();
        let tools = env::var("PATH").unwrap();
        host.set("PATH", format!("/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin:{tools}"));
        host.set("MVM_HOME", "/var/lib/mvm");
        let mut machine = Self { host, holder };
        ["/etc", "/usr", "/var"].iter().for_each(|folder| machine.overlay(folder.as_ref()));
        machine.run(
            r#"rm -rf /var/lib/mvm /etc/default/mvm /usr/bin/mvm /usr/local/bin/mvm
               mkdir home /var/lib/mvm
               mount --bind home /var/lib/mvm
               printf '#!/bin/sh\nexec nsenter %s env -C "$PWD" mvm "$@"\n' "$1" > enter
               chmod +x enter"#,
            &[&machine.namespaces().join(" ")],
        );
        machine.host.program = machine.path("enter");
        machine
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.host.set(name, value.as_ref());
    }

    /// From here on, what it writes under `folder` is its own.
    pub fn overlay(&self, folder: &Path) {
        self.run(OVERLAY, &[&folder]);
    }

    pub fn hide(&self, folder: &Path) {
        self.run(r#"test ! -d "$1" || mount -t tmpfs hidden "$1""#, &[&folder]);
    }

    /// A program on it, with the tester's own environment.
    pub fn enter(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(self.namespaces()).args(["env", "-C"]).arg(self.path("")).arg(program);
        command.stdin(Stdio::null());
        command
    }

    pub fn shell(&self, script: &str, arguments: &[&dyn AsRef<OsStr>]) -> Command {
        let mut command = self.enter("sh");
        command.env_clear().envs(self.environment.clone());
        command.args(["-ec", script, "sh"]).args(arguments);
        command
    }

    /// Returns the script's output without the last newline.
    #[track_caller]
    pub fn run(&self, script: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
        run(&mut self.shell(script, arguments)).trim_end().to_owned()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.shell(script, &[]).output().unwrap().status.success()
    }

    /// Starts a server, whose log is shown if the test fails.
    pub fn start(&self, name: &str, script: &str) {
        let log = File::create(self.path(&format!("{name}.log"))).unwrap();
        let mut server = self.shell(&format!("({script}) &"), &[]);
        assert!(server.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    }

    /// Hands pid 1 over.
    pub fn boot_into(&mut self, line: &str) {
        writeln!(self.holder.stdin.as_mut().unwrap(), "exec {line}").unwrap();
    }

    /// Gives this machine an `eth0` on the bridge `br0` of another.
    pub fn plug_into(&self, other: &Self, address: &str) {
        let (own, port) = (self.holder.id(), format!("veth{}", self.holder.id()));
        let line = format!("link add {port} type veth peer name eth0 netns {own}");
        let network = format!("--net=/proc/{}/ns/net", other.holder.id());
        run(Command::new("nsenter").args([&network, "ip"]).args(line.split(' ')));
        other.run(r#"ip link set "$1" master br0 up"#, &[&port]);
        self.run(r#"ip address add "$1/24" dev eth0; ip link set eth0 up"#, &[&address]);
    }

    /// Moves the calling thread, and the threads that it starts, to this machine's network.
    pub fn join_network(&self) {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id())).unwrap();
        nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Kills all its processes at once, and returns when they are gone.
    pub fn kill(&mut self) {
        let children = format!("/proc/{0}/task/{0}/children", self.holder.id());
        if self.holder.try_wait().unwrap().is_none() {
            signal(fs::read_to_string(children).unwrap().trim().parse().unwrap(), SIGKILL);
        }
        self.holder.wait().unwrap();
        // That leaves no daemon to shut down.
        self.host.program = "true".into();
    }

    fn namespaces(&self) -> [String; 4] {
        [("mount", "mnt"), ("net", "net"), ("uts", "uts"), ("pid", "pid_for_children")]
            .map(|(flag, file)| format!("--{flag}=/proc/{}/ns/{file}", self.holder.id()))
    }
}

impl Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.kill();
        let is_log = |path: &PathBuf| path.extension().is_some_and(|it| it == "log");
        let logs = fs::read_dir(self.path("")).unwrap().flatten().map(|entry| entry.path());
        for log in logs.filter(|path| thread::panicking() && is_log(path)) {
            let text = fs::read_to_string(&log).unwrap_or_default();
            let lines: Vec<&str> = text.lines().collect();
            eprintln!("{}:\n{}", log.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

//! Builds the root file system from which every place runs its servers, so that all run the same
//! files.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::args::{GuestBench, Workload};
use crate::child::output_of;
use crate::print_status;
use crate::programs::{Program, within_root};
use crate::report::Samples;
use crate::wait::WaitLimit;

const WORKER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/worker"));
const GO_SERVER: &str = include_str!("../../../fixtures/workloads/go/main.go");
const NODE_SERVER: &str = "const server = require('http').createServer((_, reply) => reply.end());
server.listen(+process.argv[2], process.env.ADDRESS || '127.0.0.1',
    () => console.log('listening', server.address().port));";

/// A program that takes a port as its last argument, and prints `listening PORT`.
pub struct Server {
    pub name: &'static str,
    /// The program's absolute path within the root, and its arguments. It runs in the root's top
    /// folder.
    pub command: Vec<String>,
}

/// The root file system's folder, and the servers in it.
pub struct RootFs {
    pub folder: PathBuf,
    /// The built-in server that runs the loop and transfer workloads.
    pub worker: Server,
    /// The Go and Node servers with empty replies, if they were asked for and this host has their
    /// tools.
    pub no_op_servers: Vec<Server>,
    pub versions: Vec<(&'static str, String)>,
}

impl RootFs {
    /// Builds the root in `scratch`. A server whose tools are missing is recorded in `samples` as
    /// skipped.
    pub fn make(
        scratch: &Path,
        args: &GuestBench,
        wait_limit: &WaitLimit,
        samples: &mut Samples,
    ) -> Result<Self> {
        let folder = scratch.join("root");
        let file = folder.join("worker");
        let written = fs::create_dir(&folder).and_then(|()| fs::write(&file, WORKER));
        let written =
            written.and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o755)));
        written.with_context(|| format!("cannot write {}", file.display()))?;
        let worker = Server { name: "worker", command: vec!["/worker".to_owned()] };
        let mut root = Self { folder, worker, no_op_servers: Vec::new(), versions: Vec::new() };

        if args.has(Workload::Go) {
            let version = output_of(go(scratch)?.args(["env", "GOVERSION"]), wait_limit);
            if let Some(version) = samples.or_skip("*/go", version) {
                root.add_go(scratch, args.cache.as_deref(), version.trim(), wait_limit)?;
            }
        }
        if args.has(Workload::Node)
            && let Some(node) = samples.or_skip("*/node", Program::node(wait_limit))
        {
            root.add_node(node)?;
        }
        Ok(root)
    }

    fn add_go(
        &mut self,
        scratch: &Path,
        cache: Option<&Path>,
        version: &str,
        wait_limit: &WaitLimit,
    ) -> Result<()> {
        let mut key = DefaultHasher::new();
        (GO_SERVER, version).hash(&mut key);
        let cache = cache.unwrap_or(scratch);
        let kept = cache.join(format!("go-server-{:016x}", key.finish()));
        if !kept.exists() {
            print_status("Compiling the Go server");
            fs::write(scratch.join("main.go"), GO_SERVER)?;
            let build = ["build", "-trimpath", "-ldflags=-s -w", "-o", "go-server", "main.go"];
            output_of(go(scratch)?.args(build), wait_limit)
                .context("cannot compile the Go server")?;
            let keep = || -> Result<()> {
                fs::create_dir_all(cache)?;
                let whole = NamedTempFile::new_in(cache)?.into_temp_path();
                fs::copy(scratch.join("go-server"), &whole)?;
                Ok(whole.persist(&kept)?)
            };
            keep().with_context(|| format!("cannot write {}", kept.display()))?;
        }
        self.copy(&kept, Path::new("go-server"))?;
        self.no_op_servers.push(Server { name: "go", command: vec!["/go-server".to_owned()] });
        self.versions.push(("go", version.trim_start_matches("go").to_owned()));
        Ok(())
    }

    /// Copies this machine's Node into the root, with all the files that it loads, at the same
    /// paths.
    fn add_node(&mut self, node: Program) -> Result<()> {
        node.files.iter().try_for_each(|path| self.copy(path, path))?;
        fs::write(self.folder.join("server.cjs"), NODE_SERVER)?;
        let command = vec![node.executable.display().to_string(), "server.cjs".to_owned()];
        self.no_op_servers.push(Server { name: "node", command });
        self.versions.push(("node", node.version));
        Ok(())
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.host_path(to);
        let copied =
            to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::copy(from, &to));
        copied.map(drop).with_context(|| format!("cannot copy {}", from.display()))
    }

    /// Maps a path within the root to its path on the host. A `..` cannot lead out of the root.
    pub fn host_path(&self, path: &Path) -> PathBuf {
        self.folder.join(within_root(path))
    }
}

/// Returns a `go` command that builds for x86-64 Linux, without the user's settings, downloads or
/// telemetry.
fn go(scratch: &Path) -> Result<Command> {
    let settings = scratch.join("settings");
    fs::create_dir_all(settings.join("go/telemetry"))?;
    fs::write(settings.join("go/telemetry/mode"), "off")?;
    let mut command = Command::new("go");
    command.current_dir(scratch).env("XDG_CONFIG_HOME", settings).envs([
        ("CGO_ENABLED", "0"),
        ("GO111MODULE", "off"),
        ("GOARCH", "amd64"),
        ("GOFLAGS", ""),
        ("GOOS", "linux"),
        ("GOPROXY", "off"),
        ("GOTOOLCHAIN", "local"),
    ]);
    Ok(command)
}

//! The place that runs a server as a plain process, with no isolation.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::{NamedTempFile, TempPath};

use super::{Instance, LISTENING, Place, Server, Testbed};
use crate::child::ChildProcess;
use crate::report::System;

pub struct Processes<'a>(pub &'a Testbed<'a>);

/// A child process that has announced a server's port on its standard output.
pub struct ServerProcess {
    pub program: ChildProcess,
    port: u16,
    _log: TempPath,
}

impl Place for Processes<'_> {
    fn system(&self) -> System {
        System::Process
    }

    fn start(&self, server: &Server, _: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        let root = self.0.root;
        let mut command = Command::new(root.host_path(Path::new(&server.command[0])));
        command.args(&server.command[1..]).arg("0").current_dir(&root.folder).env_clear();
        Ok(Box::new(ServerProcess::start(self.0, &mut command)?))
    }
}

impl ServerProcess {
    pub fn start(testbed: &Testbed, command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new_in(testbed.folder)?.into_temp_path();
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut program = ChildProcess::start(command, PathBuf::from(&log))?;
        let text = program.expect(&LISTENING, &testbed.timeouts.wait_limit)?;
        let port = text.split_whitespace().last().unwrap_or_default().parse()?;
        Ok(Self { program, port, _log: log })
    }
}

impl Instance for ServerProcess {
    fn port(&self) -> u16 {
        self.port
    }

    fn pid(&mut self) -> Result<u32> {
        Ok(self.program.child.id())
    }
}

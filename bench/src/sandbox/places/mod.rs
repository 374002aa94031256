//! Where a server can run.

mod process;
mod runc;
mod vm;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use regex::Regex;

use self::process::Processes;
use self::runc::Runc;
use self::vm::{Booted, Restored, VmLauncher};
use super::args::GuestBench;
use super::rootfs::{RootFs, Server};
use crate::Context;
use crate::report::{Host, Samples, System};
use crate::wait::Timeouts;

/// The line with which a server gives its port.
static LISTENING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("^listening [0-9]+$").expect("the pattern is valid"));

/// What the places and the workloads share.
pub struct Testbed<'a> {
    pub args: &'a GuestBench,
    pub context: &'a Context,
    pub root: &'a RootFs,
    pub folder: &'a Path,
    pub timeouts: Timeouts,
}

pub trait Place: Sync {
    fn system(&self) -> System;

    /// Does what needs doing only once, before `server` is first started.
    fn prepare(&self, _server: &Server) -> Result<()> {
        Ok(())
    }

    /// Returns as soon as the server listens. It may connect to the host's loopback port `host_port`.
    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>>;
}

/// A running server. It is stopped when this is dropped.
pub trait Instance: Send {
    /// The port of the host's loopback address that leads to it.
    fn port(&self) -> u16;

    /// The host's process that holds it.
    fn pid(&mut self) -> Result<u32>;

    /// Keeps its memory, and has it use no CPU. An idle process uses none anyway.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }

    /// A copy of the whole of it, if it is a VM.
    fn fork(&mut self) -> Result<Option<Box<dyn Instance + '_>>> {
        Ok(None)
    }
}

impl Testbed<'_> {
    pub fn kernel(&self) -> Result<&Path> {
        if let Some(kernel) = &self.args.kernel {
            return Ok(kernel);
        }
        self.context.kernel.as_deref().map_err(|why| anyhow!("{why}"))
    }

    /// A plain process, whichever places were asked for.
    pub fn on_host(&self) -> impl Place {
        Processes(self)
    }
}

/// Those that were asked for. One that this host lacks is noted in `samples`.
pub fn open<'a>(
    testbed: &'a Testbed,
    host: &mut Host,
    samples: &mut Samples,
) -> Result<Vec<Box<dyn Place + 'a>>> {
    let mut places: Vec<Box<dyn Place>> = Vec::new();
    let mut launcher = None;
    for system in [System::Booted, System::Restored] {
        if testbed.args.has_place(system)
            && let Some(kernel) = samples.or_skip(&format!("{system}/*"), testbed.kernel())
        {
            let shared =
                launcher.map_or_else(|| VmLauncher::new(testbed, kernel).map(Arc::new), Ok)?;
            launcher = Some(shared.clone());
            places.push(match system {
                System::Booted => Box::new(Booted(shared)),
                _ => Box::new(Restored(shared)),
            });
        }
    }
    if testbed.args.has_place(System::Runc)
        && let Some(runc) = samples.or_skip("runc/*", Runc::new(testbed))
    {
        host.tools.insert("runc", runc.version.clone());
        places.push(Box::new(runc));
    }
    if testbed.args.has_place(System::Process) {
        places.push(Box::new(Processes(testbed)));
    }
    Ok(places)
}

//! The places where a workload's server can run, behind one trait.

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

/// Matches the line in which a server announces its port.
static LISTENING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("^listening [0-9]+$").expect("the pattern is valid"));

/// The arguments, files and timeouts that all places and workloads share.
pub struct Testbed<'a> {
    pub args: &'a GuestBench,
    pub context: &'a Context,
    pub root: &'a RootFs,
    pub folder: &'a Path,
    pub timeouts: Timeouts,
}

/// A way to run a server: in a booted VM, a restored VM, a container or a plain process.
pub trait Place: Sync {
    fn system(&self) -> System;

    /// Does the one-time work that `server` needs before its first start, such as taking a
    /// snapshot.
    fn prepare(&self, _server: &Server) -> Result<()> {
        Ok(())
    }

    /// Starts `server`, and returns as soon as it listens. The server is allowed to connect to
    /// `host_port` on the host's loopback address.
    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>>;
}

/// A running server. It is stopped when this is dropped.
pub trait Instance: Send {
    /// Returns the port on the host's loopback address that leads to the server.
    fn port(&self) -> u16;

    /// Returns the host process that holds the server's memory, which for a VM is its VMM.
    fn pid(&mut self) -> Result<u32>;

    /// Makes the instance use no CPU, while it keeps its memory. An idle process needs nothing
    /// done.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }

    /// Forks the whole instance if it is a VM, and otherwise returns `None`.
    fn fork(&mut self) -> Result<Option<Box<dyn Instance + '_>>> {
        Ok(None)
    }
}

impl Testbed<'_> {
    /// Returns the VMs' kernel, or the reason why this host cannot boot one.
    pub fn kernel(&self) -> Result<&Path> {
        if let Some(kernel) = &self.args.kernel {
            return Ok(kernel);
        }
        self.context.kernel.as_deref().map_err(|why| anyhow!("{why}"))
    }

    /// Returns the plain-process place, even if the user did not select it.
    pub fn on_host(&self) -> impl Place {
        Processes(self)
    }
}

/// Returns the places that the user selected. A place that this host lacks is recorded in `samples`
/// as skipped.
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

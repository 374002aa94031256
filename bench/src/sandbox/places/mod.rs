//! The places where a workload's server can run, behind one trait.

mod container;
mod nanos;
mod process;
mod vm;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use regex::Regex;

use self::container::Runtime;
use self::nanos::Nanos;
use self::process::Processes;
use self::vm::{Booted, Guest, Restored, VmLauncher};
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
    let [mut linux, mut unikernel] = [None, None];
    for system in [System::Booted, System::Restored, System::Unikernel, System::UnikernelRestored] {
        let (launcher, guest) = match system {
            _ if !testbed.args.has_place(system) => continue,
            System::Booted | System::Restored => {
                (&mut linux, testbed.kernel().map(|kernel| Guest::Linux(kernel.to_owned())))
            }
            _ => (&mut unikernel, Nanos::find(testbed).map(Guest::Nanos)),
        };
        let Some(guest) = samples.or_skip(&format!("{system}/*"), guest) else { continue };
        let shared = match launcher {
            Some(shared) => Arc::clone(shared),
            None => launcher.insert(Arc::new(VmLauncher::new(testbed, guest)?)).clone(),
        };
        places.push(match system.is_clone() {
            true => Box::new(Restored(system, shared)),
            false => Box::new(Booted(system, shared)),
        });
    }
    for (system, program) in [(System::Gvisor, "runsc"), (System::Runc, "runc")] {
        if testbed.args.has_place(system)
            && let Some(runtime) =
                samples.or_skip(&format!("{system}/*"), Runtime::new(testbed, system, program))
        {
            host.tools.insert(program, runtime.version.clone());
            places.push(Box::new(runtime));
        }
    }
    if testbed.args.has_place(System::Process) {
        places.push(Box::new(Processes(testbed)));
    }
    Ok(places)
}

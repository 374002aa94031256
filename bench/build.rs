//! Compiles the small kernels and the workloads, so that `mvm bench` has its guests wherever it is installed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

const WITNESS: &str = "../fixtures/kernels/witness";
const SERVER: &str = "../fixtures/kernels/server";
const WORKER: &str = "../fixtures/workloads";
const DEVICES: &str = "../fixtures/workloads/devices";

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for (source, name) in
        [(WITNESS, "witness"), (SERVER, "server"), (WORKER, "worker"), (DEVICES, "devices-init")]
    {
        let status = Command::new(format!("{source}/build")).arg(folder.join(name)).status()?;
        if !status.success() {
            return Err(io::Error::other(format!("cannot compile the {name} with gcc: {status}")));
        }
        println!("cargo::rerun-if-changed={source}");
    }
    Ok(())
}

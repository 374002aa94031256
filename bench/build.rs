//! Compiles the witness, so that `mvm bench` has a guest wherever it is installed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

const WITNESS: &str = "../fixtures/kernels/witness";

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    let status = Command::new(format!("{WITNESS}/build")).arg(folder.join("witness")).status()?;
    if !status.success() {
        return Err(io::Error::other(format!("cannot compile the witness with gcc: {status}")));
    }
    println!("cargo::rerun-if-changed={WITNESS}");
    Ok(())
}

//! Links `mvm-agent` statically, so that it runs in any image.
//!
//! Cargo can turn `crt-static` on only for a whole build, and the other programs need the host's
//! name resolution. So for that one program, linker scripts stand in for the shared libraries.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for library in ["c", "gcc_s", "m", "dl", "pthread", "rt", "util"] {
        fs::write(
            folder.join(format!("lib{library}.so")),
            "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)",
        )?;
    }
    for argument in ["-static-pie", "-Wl,--strip-all", &format!("-L{}", folder.display())] {
        println!("cargo::rustc-link-arg-bin=mvm-agent={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

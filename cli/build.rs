//! Links `mvm-agent` and `mvm-envd` statically, so that they run in any image.
//!
//! Cargo can turn `crt-static` on only for a whole build, and the other programs need the host's
//! name resolution. So for those two, linker scripts stand in for the shared libraries.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for library in ["c", "gcc_s", "m", "dl", "pthread", "rt", "util"] {
        fs::write(
            folder.join(format!("lib{library}.so")),
            "GROUP(-l:libc.a -l:libm.a -l:libgcc_eh.a -l:libgcc.a)",
        )?;
    }
    for argument in ["-static-pie", "-Wl,--strip-all", &format!("-L{}", folder.display())] {
        for program in ["mvm-agent", "mvm-envd"] {
            println!("cargo::rustc-link-arg-bin={program}={argument}");
        }
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

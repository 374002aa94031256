//! `mvm lab`: runs a command on an emulated host that has a full KVM.

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use mvm_lab::Lab;

use crate::args;

/// The least memory that holds the lab's own kernel and first process.
const MIN_MEMORY: u64 = 256 << 20;

pub fn run(args: args::Lab) -> Result<ExitCode> {
    if args.inside {
        mvm_lab::serve_inside()?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(args.memory >= MIN_MEMORY, "too little memory: the lab needs at least 256 MiB");
    let mut shares = Vec::new();
    for folder in args.shares {
        let real =
            folder.canonicalize().with_context(|| format!("cannot share {}", folder.display()))?;
        ensure!(real.is_dir(), "cannot share {}: it is not a folder", folder.display());
        shares.push(real);
    }
    let mut command = args.command;
    if command.is_empty() {
        command.push(
            env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into()),
        );
    }
    let is_both = args.forwards.iter().any(|port| args.published.contains(port));
    ensure!(!is_both, "a port cannot be both forwarded and published");
    let forwards = args.forwards.into_iter().collect();
    let lab = Lab {
        program: env::current_exe()?,
        memory_bytes: args.memory,
        shares,
        forwards,
        published: args.published.into_iter().collect(),
        has_xsave: args.xsave,
    };
    Ok(lab.run(command)?.into())
}

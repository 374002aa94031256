//! Shell completions and man pages, both made from the `--help` text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Cli;
use crate::output;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mvm", &mut script);
    output::bytes(&script)
}

pub fn pages(folder: &Path) -> Result<()> {
    // Its page would have the name that its `--version` gives.
    let command =
        Cli::command().mut_subcommand("firecracker", |it| it.display_name("mvm-firecracker"));
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write the man pages in {}", folder.display()))
}

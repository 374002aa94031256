//! Shell completions and man pages, both made from the `--help` text.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::complete;
use crate::args::Cli;
use crate::output;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mvm", &mut script);
    output::write_stdout(complete::add_names(shell, String::from_utf8(script)?).as_bytes())
}

pub fn pages(folder: &Path) -> Result<()> {
    // Its page would have the name that its `--version` gives.
    let mut command = Cli::command()
        .mut_subcommand("firecracker", |it| it.display_name("mvm-firecracker"))
        .disable_help_subcommand(true);
    command.build();
    fs::create_dir_all(folder)
        .and_then(|()| write_pages(&command, folder))
        .with_context(|| format!("cannot write the man pages in {}", folder.display()))
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let source = concat!("mvm ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone()).source(source).generate_to(folder)?;
    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|it| write_pages(it, folder))
}

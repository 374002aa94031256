//! The `mvm-uffd-handler` program. The daemon starts one for all its VMs.

use std::path::PathBuf;

use clap::Parser;

/// Serves the page faults of a host's restored VMs. `mvm serve` starts it.
#[derive(Parser)]
#[command(name = "mvm-uffd-handler", version)]
struct Args {
    /// The socket to listen on
    #[arg(long)]
    socket: PathBuf,
    /// The folder for chunks from remote stores
    #[arg(long)]
    cache: PathBuf,
    /// The folder for the working sets that this host has learned
    #[arg(long)]
    learned: PathBuf,
    /// The folder that records which store belongs at each location
    #[arg(long)]
    known_stores: Option<PathBuf>,
    #[command(flatten)]
    logging: mvm::Logging,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    args.logging.start();
    Ok(mvm_uffd_handler::serve(&args.socket, args.cache, args.learned, args.known_stores)?)
}

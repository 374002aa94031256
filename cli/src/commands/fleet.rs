//! `mvm router` and `mvm cache-server`. Both run in the foreground, and need no daemon and no home.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::termination_signal;
use crate::args::{CacheServer, Router};

pub async fn router(args: Router) -> Result<()> {
    let Router { listen, routes, trusted_proxies, metrics_listen, drain_timeout, .. } = args;
    args.logging.start();
    mvm_wire::raise_descriptor_limit()?;
    let tls = args.tls_cert.zip(args.tls_key);
    let options =
        mvm_router::Options { listen, tls, routes, trusted_proxies, metrics_listen, drain_timeout };
    Ok(mvm_router::serve(options, termination_signal()?).await?)
}

pub async fn cache_server(args: CacheServer) -> Result<()> {
    args.logging.start();
    mvm_wire::raise_descriptor_limit()?;
    // foyer 0.22 prints a line for debugging when it opens its file, and the server has no output.
    nix::unistd::dup2_stdout(File::create("/dev/null")?)?;
    let options = mvm_cache_server::Options {
        listen: args.listen,
        memory_bytes: args.memory,
        folder: args.dir,
        disk_bytes: args.disk,
        password: args.password_file.as_deref().map(read_password).transpose()?,
    };
    Ok(mvm_cache_server::serve(options, termination_signal()?).await?)
}

fn read_password(path: &Path) -> Result<String> {
    let text =
        mvm_files::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        text.trim().lines().count() == 1,
        "{} must hold a password on one line",
        path.display()
    );
    Ok(text.trim().to_owned())
}

//! `mvm cache-server`: one server of the shared cache, with hot entries in memory and the others on flash.
//!
//! It speaks the few commands of Redis's protocol that mvm's hosts use, so they treat it as they treat
//! Valkey. It knows nothing of chunks or stores, and its hosts do not trust it.

#![forbid(unsafe_code)]

mod commands;
mod entries;
mod log_state;
mod resp;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::commands::MAX_PASSWORD;
use self::entries::Entries;

const MAX_CONNECTIONS: usize = 16_384;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Options {
    pub listen: SocketAddr,
    pub memory_bytes: u64,
    /// The folder on flash, and how much of it is used.
    pub folder: PathBuf,
    pub disk_bytes: Option<u64>,
    pub password: Option<String>,
}

impl Options {
    fn disk_bytes(&self) -> u64 {
        self.disk_bytes.unwrap_or(self.memory_bytes.saturating_mul(10).max(entries::MIN_DISK))
    }
}

/// Why a server cannot start, or could not finish its writes.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot use {}: {cause}", folder.display())]
    Folder { folder: PathBuf, cause: io::Error },
    #[error("{0}")]
    Invalid(String),
}

/// Serves until `stop` is ready, and then finishes its writes.
pub async fn serve(options: Options, stop: impl Future) -> Result<(), Error> {
    if options.password.as_ref().is_some_and(|it| it.len() > MAX_PASSWORD) {
        return Err(Error::Invalid(format!("a password has at most {MAX_PASSWORD} bytes")));
    }
    if options.password.is_none() && !options.listen.ip().to_canonical().is_loopback() {
        let address = options.listen;
        return Err(Error::Invalid(format!(
            "{address} is not on loopback, so it needs --password-file"
        )));
    }
    let entries = Arc::new(Entries::open(&options).await?);
    // The port opens after the index has been read, so that no host waits for that.
    let failed = |cause| Error::Listen { address: options.listen, cause };
    let listener = TcpListener::bind(options.listen).await.map_err(failed)?;
    tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving");
    let password = options.password.map(|it| blake3::hash(it.as_bytes()));
    let (mut connections, mut stop) = (JoinSet::new(), pin!(stop));
    loop {
        tokio::select! {
            _ = &mut stop => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(commands::serve(stream, entries.clone(), password))),
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            },
        }
    }
    drop((listener, connections));
    entries.close().await.map_err(|cause| Error::Folder { folder: options.folder, cause })
}

//! Runs the async client from code that has no async runtime.

use std::io;

use tokio::runtime::{Builder, Runtime};

use crate::Client;

/// A [`Client`] with a runtime of its own, which runs on the calling thread.
pub struct BlockingClient {
    client: Client,
    runtime: Runtime,
}

impl BlockingClient {
    /// Takes the settings of `client`. Its idle connections are not shared, since a connection
    /// works only on the runtime that opened it.
    pub fn new(client: &Client) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: client.with_own_connections(), runtime })
    }

    /// Blocks until the future that `call` returns is done, as in `call(|mvm| mvm.list_vms())`.
    ///
    /// # Panics
    ///
    /// If it is called from async code.
    pub fn call<'a, F: Future>(&'a self, call: impl FnOnce(&'a Client) -> F) -> F::Output {
        self.runtime.block_on(async { call(&self.client).await })
    }
}

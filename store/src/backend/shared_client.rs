//! The S3 client that all of one caller's handles on a store share. It is rebuilt when a request
//! fails and newer settings or credentials may cure that.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::aws_files::FilesStamp;
use super::connection::Connection;
use crate::{AwsEnv, Error, Result};

/// The shortest time between two rebuilds that are caused by a refusal alone. Though no file has
/// changed, a `credential_process` or a container endpoint may have new keys.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// The current S3 connection of one caller, and the environment from which to rebuild it.
pub(crate) struct SharedClient {
    env: AwsEnv,
    current: Mutex<Arc<Connection>>,
    /// Held during a rebuild, so that requests that fail together share one new client.
    renewing: tokio::sync::Mutex<()>,
}

impl SharedClient {
    pub async fn connect(bucket: &str, prefix: &str, env: &AwsEnv) -> Result<Self> {
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let first = Connection::new(bucket.to_owned(), prefix, env, None).await?;
        let current = Mutex::new(Arc::new(first));
        Ok(Self { env: env.clone(), current, renewing: tokio::sync::Mutex::default() })
    }

    /// Whether the caller's AWS files are as they were when the client was built.
    pub async fn is_current(&self) -> Result<bool> {
        let now = FilesStamp::take(&self.env).await?;
        Ok(self.connection().aws_files_stamp.is_unchanged(&now))
    }

    pub(super) fn connection(&self) -> Arc<Connection> {
        self.current.lock().clone()
    }

    /// Runs `request`. If it fails and the client is rebuilt for that, runs it once more.
    pub(super) async fn run<T, F>(&self, request: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        use Error::{Refused, Unavailable, WrongRegion};
        let used = self.connection();
        match request(used.clone()).await {
            Err(error @ (Refused { .. } | Unavailable { .. } | WrongRegion { .. })) => {
                match self.renew(&used, &error).await {
                    Ok(Some(renewed)) => request(renewed).await,
                    Ok(None) => Err(error),
                    Err(cause) => {
                        tracing::warn!("cannot reload the settings for {}: {cause}", used.url(""));
                        Err(error)
                    }
                }
            }
            other => other,
        }
    }

    /// Returns a connection to retry with after `failed` gave `error`, or `None` if a new one would
    /// fare no better.
    async fn renew(
        &self,
        failed: &Arc<Connection>,
        error: &Error,
    ) -> Result<Option<Arc<Connection>>> {
        let _renewing = self.renewing.lock().await;
        let current = self.connection();
        if !Arc::ptr_eq(&current, failed) {
            return Ok(Some(current));
        }
        let (is_due, region) = match error {
            Error::WrongRegion { region: Some(region), .. } => (true, Some(region.clone())),
            Error::Refused { .. } => (failed.built_at.elapsed() >= RENEWAL_INTERVAL, None),
            _ => (false, None),
        };
        if !is_due && self.is_current().await? {
            return Ok(None);
        }
        let region = region.or_else(|| failed.redirected_to.clone());
        let (bucket, prefix) = (failed.bucket.clone(), failed.prefix.clone());
        let new = Connection::new(bucket, prefix, &self.env, region).await?;
        if new.identity() != failed.identity() {
            return Err(Error::Invalid("they now lead to another server".to_owned()));
        }
        let new = Arc::new(new);
        *self.current.lock() = new.clone();
        Ok(Some(new))
    }
}

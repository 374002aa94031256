//! The user's S3 bucket, which holds a copy of the snapshot while a benchmark runs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::mvm::{Daemon, Store};
use crate::print_status;
use crate::relay::Relay;
use crate::session::Session;

/// The variables that may name the S3 server, in the order in which the AWS SDK prefers them.
const ENDPOINTS: [&str; 2] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];

/// A store in S3, reached directly or through a relay that delays each request.
pub struct Bucket {
    pub direct: Store,
    /// The same store through the relay. Without an `http://` endpoint there is no relay, and this
    /// equals `direct`.
    pub delayed: Store,
    relay: Option<Relay>,
}

/// Removes the snapshot's name from the bucket when it is dropped.
pub struct UploadGuard<'a> {
    daemon: &'a Daemon,
    store: &'a Store,
    snapshot: &'a str,
}

impl Bucket {
    pub fn new(url: &str, environment: &[(String, String)], delay: Duration) -> Result<Self> {
        let direct = Store::new(url, environment);
        let find = |wanted: &&str| {
            environment.iter().position(|(name, value)| name == wanted && !value.is_empty())
        };
        let endpoint = ENDPOINTS.iter().find_map(find);
        let endpoint = endpoint.and_then(|at| Some((at, split_endpoint(&environment[at].1)?)));
        let Some((at, (server, path))) = endpoint else {
            // Under TLS, a relay could neither keep the server's name nor tell requests apart.
            ensure!(delay.is_zero(), "--delay needs an AWS_ENDPOINT_URL that starts with http://");
            return Ok(Self { direct, delayed: Store::new(url, environment), relay: None });
        };
        let relay = Relay::start(server, delay).context("cannot start the relay to S3")?;
        let mut environment = environment.to_vec();
        environment[at].1 = format!("http://{}{path}", relay.address());
        Ok(Self { direct, delayed: Store::new(url, &environment), relay: Some(relay) })
    }

    /// Copies `snapshot` from the private store to the bucket.
    pub fn upload<'a>(
        &'a self,
        session: &Session,
        daemon: &'a Daemon,
        snapshot: &'a str,
    ) -> Result<UploadGuard<'a>> {
        print_status("Copying the snapshot to S3");
        // The name is removed in the end, so it must not be one that the user has there.
        let is_taken = daemon.connect(&self.direct)?.has_snapshot(snapshot)?;
        ensure!(!is_taken, "--s3 already holds a snapshot named {snapshot}; use another prefix");
        let source = session.store.with_aws_variables(&session.context.store_environment);
        // The guard comes first, since a copy whose reply is lost may have created the name.
        let upload = UploadGuard { daemon, store: &self.direct, snapshot };
        daemon.connect(&source)?.copy(snapshot, &self.direct)?;
        Ok(upload)
    }

    /// Returns how many requests have passed the relay since the last call, if there is a relay.
    pub fn take_requests(&self) -> Option<u64> {
        self.relay.as_ref().map(Relay::take_requests)
    }
}

impl Drop for UploadGuard<'_> {
    fn drop(&mut self) {
        let removed = self.daemon.connect_for_cleanup(self.store).and_then(|mut client| {
            if client.has_snapshot(self.snapshot)? {
                client.remove_snapshot(self.snapshot)?;
            }
            Ok(())
        });
        if let Err(error) = removed {
            print_status(format_args!(
                "The snapshot {} may be left in S3: {error:#}",
                self.snapshot
            ));
        }
    }
}

/// Splits an `http://` URL into its `host:port` and its path.
fn split_endpoint(url: &str) -> Option<(String, &str)> {
    let rest = url.strip_prefix("http://")?;
    let (server, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let has_port = server.contains(':') && !server.ends_with(']');
    Some((if has_port { server.to_owned() } else { format!("{server}:80") }, path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_server_and_a_path() {
        assert_eq!(split_endpoint("http://127.0.0.1:9000"), Some(("127.0.0.1:9000".into(), "")));
        assert_eq!(split_endpoint("http://localhost/s3/"), Some(("localhost:80".into(), "/s3/")));
        assert_eq!(split_endpoint("http://[::1]"), Some(("[::1]:80".into(), "")));
    }

    #[test]
    fn a_delay_that_cannot_be_applied_is_refused() {
        let tls = [("AWS_ENDPOINT_URL".to_owned(), "https://localhost".to_owned())];
        for environment in [&tls[..], &[]] {
            assert!(Bucket::new("s3://b", environment, Duration::from_millis(20)).is_err());
            let undelayed = Bucket::new("s3://b", environment, Duration::ZERO).unwrap();
            assert_eq!(undelayed.take_requests(), None);
        }
    }
}

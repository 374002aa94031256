//! `mvm bench cache`: measures how much one slow server delays the readers of a shared cache.

use std::time::Duration;

use anyhow::{Result, ensure};
use mvm_api::Prefetch;

use super::s3::Bucket;
use super::starts::{ConcurrentClients, add_starts};
use crate::args::Cache;
use crate::mvm::Daemon;
use crate::relay::Relay;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;

pub fn run(session: &Session, args: &Cache) -> Result<Samples> {
    let bucket = Bucket::new(&args.s3, &session.context.store_environment, Duration::ZERO)?;
    // The healthy case has a relay too, so that the delay is all that differs.
    let relay = |delay| Relay::start(args.servers[0].clone(), delay);
    let cases = [("healthy", relay(Duration::ZERO)?), ("one-slow", relay(args.delay)?)];
    let host = |relay: &Relay| -> Result<Daemon> {
        let (daemon, mut servers) = (session.daemon()?, args.servers.clone());
        servers[0] = relay.address().to_string();
        daemon.configure(&format!("shared_cache = {}", serde_json::json!(servers)))?;
        Ok(daemon)
    };
    let (snapshot, owner) = (session.prepare()?, session.daemon()?);
    let _upload = bucket.upload(session, &owner, &snapshot)?;
    for (_, relay) in &cases {
        host(relay)?.connect(&bucket.delayed)?.pull(&snapshot)?;
    }

    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        for (name, relay) in &cases {
            let (case, daemon) = (Case::mvm(name).against(cases[0].0), host(relay)?);
            let clients = ConcurrentClients::new(session, &daemon, &bucket.delayed)?;
            add_starts(
                samples,
                &case,
                clients.time(|client| client.restore(&snapshot, Prefetch::None))?,
            );
            let caches = daemon.connect(&bucket.delayed)?.caches()?;
            ensure!(
                caches.shared.misses == 0,
                "the cache servers lacked {} chunks",
                caches.shared.misses
            );
            let mut sample = Sample::new(caches.shared.p99_ms);
            sample.count("chunks", Some(caches.shared.hits));
            sample.details.insert("p50_ms", caches.shared.p50_ms);
            samples.add(&case, Measure::ChunkP99, sample);
        }
        Ok(())
    })?;
    Ok(samples)
}

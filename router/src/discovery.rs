//! Finds each route's hosts, again and again.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};

use crate::Error;
use crate::nomad::Nomad;
use crate::route::{Route, RouteSpec, Source};

const INTERVAL: Duration = Duration::from_secs(5);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Discovery {
    /// Present if a route needs it.
    nomad: Option<Nomad>,
}

/// What one source last gave. If a lookup fails, its hosts stay, since the probes find the dead ones.
#[derive(Clone, Default)]
struct Found {
    addresses: Vec<SocketAddr>,
    error: Option<String>,
}

impl Discovery {
    pub fn new(routes: &[RouteSpec]) -> Result<Self, Error> {
        let mut sources = routes.iter().flat_map(|route| &route.sources);
        let needs_nomad = sources.any(|source| matches!(source, Source::Nomad { .. }));
        Ok(Self { nomad: needs_nomad.then(Nomad::from_env).transpose().map_err(Error::Nomad)? })
    }

    /// Gives `route` its first hosts, and starts the task that keeps them up to date.
    pub async fn follow(self: Arc<Self>, route: Arc<Route>) {
        let mut found = vec![Found::default(); route.spec.sources.len()];
        self.refresh(&route, &mut found).await;
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                self.refresh(&route, &mut found).await;
            }
        });
    }

    async fn refresh(&self, route: &Route, found: &mut [Found]) {
        for (source, found) in route.spec.sources.iter().zip(&mut *found) {
            let looked_up = timeout(LOOKUP_TIMEOUT, self.look_up(source)).await;
            match looked_up.unwrap_or_else(|_| Err("a lookup got no answer in time".to_owned())) {
                Ok(addresses) => *found = Found { addresses, error: None },
                Err(error) if found.error.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!(route = route.spec.name, "{}", found.error.insert(error))
                }
            }
        }
        route
            .set_hosts(BTreeSet::from_iter(found.iter().flat_map(|it| it.addresses.clone())))
            .await;
    }

    async fn look_up(&self, source: &Source) -> Result<Vec<SocketAddr>, String> {
        match (source, &self.nomad) {
            (Source::Name(name), _) => resolve(name).await,
            (Source::Nomad { service, port }, Some(nomad)) => nomad.instances(service, *port).await,
            (Source::Nomad { .. }, None) => Ok(Vec::new()),
        }
    }
}

/// A host with both kinds of address would count twice, so IPv6 is used only for a name without IPv4.
async fn resolve(name: &str) -> Result<Vec<SocketAddr>, String> {
    let found =
        lookup_host(name).await.map_err(|cause| format!("cannot look up {name}: {cause}"))?;
    let (v4, v6): (Vec<_>, _) = found.partition(SocketAddr::is_ipv4);
    Ok(if v4.is_empty() { v6 } else { v4 })
}

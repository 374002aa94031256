//! A route: which requests it takes, where its hosts are found, and the hosts that it has now.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::http::uri::Authority;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::host::Host;
use crate::{Error, balance};

const MAX_HOSTS: usize = 4096;

/// A route as it is written: `NAME=SOURCE[,SOURCE...]`.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteSpec {
    /// A host name, `*.` and a domain, or `*`, in lower case.
    pub(crate) name: String,
    pub(crate) sources: Vec<Source>,
}

/// Where some of a route's hosts are found.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    /// `HOST:PORT`, with an address or with a name that stands for all its addresses.
    Name(String),
    /// The instances of a service in Nomad's catalogue, at their own ports or at this one.
    Nomad { service: String, port: Option<u16> },
}

pub(crate) struct Route {
    pub spec: RouteSpec,
    /// In the order in which they get requests.
    hosts: Mutex<Vec<Arc<Host>>>,
}

impl FromStr for RouteSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, sources) = text
            .split_once('=')
            .ok_or("write it like app.example.com=10.0.0.1:8080,10.0.0.2:8080")?;
        let name = name.trim().trim_end_matches('.').to_ascii_lowercase();
        if name != "*" && !is_name(name.strip_prefix("*.").unwrap_or(&name)) {
            return Err(format!("{name:?} is no name like app.example.com, *.example.com or *"));
        }
        let source = |text: &str| {
            parse_source(text.trim())
                .ok_or(format!("{text:?} is neither HOST:PORT nor nomad://SERVICE[:PORT]"))
        };
        Ok(Self { name, sources: sources.split(',').map(source).collect::<Result<_, _>>()? })
    }
}

fn parse_source(text: &str) -> Option<Source> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let (host, port) = match rest.rsplit_once(':') {
        Some((host, port)) => (host, Some(port.parse::<u16>().ok().filter(|&port| port > 0)?)),
        None => (rest, None),
    };
    match &*scheme.to_ascii_lowercase() {
        "nomad" if is_name(host) => Some(Source::Nomad { service: host.to_owned(), port }),
        "http" if is_name(host) || rest.parse::<SocketAddr>().is_ok() => {
            port.map(|_| Source::Name(rest.to_owned()))
        }
        _ => None,
    }
}

fn is_name(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-._".contains(it);
    text.starts_with(|it: char| it != '.') && text.chars().all(is_plain)
}

impl Route {
    /// Returns the routes in the order in which they are tried: exact names, and then the longest domains.
    pub fn from_specs(mut specs: Vec<RouteSpec>) -> Result<Vec<Arc<Self>>, Error> {
        specs.sort_by_key(|it| (it.name.starts_with('*'), Reverse(it.name.len()), it.name.clone()));
        if let Some(pair) = specs.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(Error::RepeatedRoute(pair[0].name.clone()));
        }
        Ok(specs.into_iter().map(|spec| Arc::new(Self { spec, hosts: Mutex::default() })).collect())
    }

    /// The first of `routes` that takes a request with this `Host` header.
    pub fn find<'a>(routes: &'a [Arc<Self>], header: &[u8]) -> Option<&'a Arc<Self>> {
        let host = Authority::try_from(header)
            .map(|it| it.host().trim_end_matches('.').to_ascii_lowercase());
        let host = host.unwrap_or_default();
        routes.iter().find(|route| match route.spec.name.strip_prefix('*') {
            Some(domain) => host.ends_with(domain),
            None => host == route.spec.name,
        })
    }

    pub fn hosts(&self) -> Vec<Arc<Host>> {
        self.hosts.lock().clone()
    }

    /// Replaces the hosts, once each new one has been probed. One that stays keeps its connections, and
    /// one that goes finishes its requests.
    pub async fn set_hosts(&self, addresses: BTreeSet<SocketAddr>) {
        let (old, name) = (self.hosts(), &self.spec.name);
        let mut addresses = Vec::from_iter(addresses);
        addresses.sort_by_cached_key(|&address| balance::rank(name, address));
        if addresses.len() > MAX_HOSTS && old.len() < MAX_HOSTS {
            tracing::warn!(
                route = name,
                "only {MAX_HOSTS} of its {} hosts are used",
                addresses.len()
            );
        }
        addresses.truncate(MAX_HOSTS);
        let host = async |address| match old.iter().find(|host| host.address == address) {
            Some(host) => host.clone(),
            None => Host::start(name.clone(), address).await,
        };
        let new = join_all(addresses.into_iter().map(host)).await;
        *self.hosts.lock() = new;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_has_a_name_and_sources_in_any_spelling() {
        let nomad = |port| Source::Nomad { service: "mvm".to_owned(), port };
        let sources = vec![
            Source::Name("[::1]:80".to_owned()),
            Source::Name("a.b:1".to_owned()),
            nomad(None),
            nomad(Some(80)),
        ];
        let parsed = " *.Example.com. = [::1]:80, http://a.b:1,nomad://mvm,Nomad://mvm:80".parse();
        assert_eq!(parsed, Ok(RouteSpec { name: "*.example.com".to_owned(), sources }));
        for text in [
            "a",
            "=a:1",
            "a=",
            "a=b",
            "a=b:0",
            "a=::1:80",
            "a*=b:1",
            "a:80=b:1",
            "a=https://b:1",
            "a=nomad://../x",
        ] {
            assert!(text.parse::<RouteSpec>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_request_takes_the_most_exact_route() {
        let routes = |names: &[&str]| {
            Route::from_specs(names.iter().map(|it| format!("{it}=h:1").parse().unwrap()).collect())
        };
        let all = routes(&["*", "*.b.c", "*.c", "a.b.c"]).unwrap();
        for (host, route) in
            [("A.b.c.:443", "a.b.c"), ("x.b.c", "*.b.c"), ("xb.c", "*.c"), ("c", "*"), ("", "*")]
        {
            assert_eq!(Route::find(&all, host.as_bytes()).unwrap().spec.name, route, "{host}");
        }
        assert!(Route::find(&routes(&["a"]).unwrap(), b"b").is_none());
        assert!(routes(&["a", "b", "A"]).is_err());
    }
}

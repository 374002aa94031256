//! Chooses a request's host, by consistent hashing with bounded loads (Mirrokni, Thorup and
//! Zadimoghaddam, 2016).
//!
//! Rendezvous hashing gives each route an order of its hosts, which is the same in every router. A request
//! goes to the first host in that order whose load is within a bound. Normally the bound is what the host
//! says that it can serve at once, so it covers the requests of all routers. When every host is full,
//! requests wait in the hosts' queues, and the bound is a little over the mean.

use std::net::SocketAddr;

/// What a router knows of one host's load.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    /// How many requests of this router it has.
    pub in_flight: usize,
    pub is_full: bool,
}

/// Whether a request may wait in its host's queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Queueing {
    NoWait,
    Wait,
}

/// The key by which a route's hosts are sorted.
pub(crate) fn rank(route: &str, host: SocketAddr) -> [u8; 32] {
    blake3::hash(format!("{route} {host}").as_bytes()).into()
}

/// Picks one of the hosts that are up, whose `loads` come in the route's order.
pub(crate) fn choose(loads: &[Load]) -> Option<(usize, Queueing)> {
    if let Some(first) = loads.iter().position(|load| !load.is_full).filter(|_| loads.len() > 1) {
        return Some((first, Queueing::NoWait));
    }
    let total: usize = loads.iter().map(|load| load.in_flight).sum();
    let bound = (5 * (total + 1)).div_ceil(4 * loads.len().max(1));
    Some((loads.iter().position(|load| load.in_flight < bound)?, Queueing::Wait))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `count` requests to hosts that each serve four at once, and returns what each has then.
    fn spread(count: usize) -> [usize; 3] {
        let mut taken = [0; 3];
        for _ in 0..count {
            let loads = taken.map(|in_flight| Load { in_flight, is_full: in_flight >= 4 });
            let (host, queueing) = choose(&loads).unwrap();
            assert_eq!(queueing == Queueing::Wait, loads.iter().all(|load| load.is_full));
            taken[host] += 1;
        }
        taken
    }

    #[test]
    fn hosts_fill_in_their_order_and_none_gets_over_a_quarter_more_than_the_mean_of_an_overload() {
        assert_eq!([4, 6, 12].map(spread), [[4, 0, 0], [4, 2, 0], [4, 4, 4]]);
        assert_eq!(spread(120).into_iter().max(), Some(50));
        assert_eq!(choose(&[]), None);
    }

    #[test]
    fn routes_spread_over_the_hosts_and_a_new_host_takes_only_its_share() {
        let first = |route: u32, hosts: u16| {
            let address = |port| SocketAddr::from(([10, 0, 0, 1], port));
            (0..hosts).min_by_key(|&port| rank(&route.to_string(), address(port)))
        };
        let moved = Vec::from_iter((0..1000).filter(|&route| first(route, 9) != first(route, 10)));
        assert!((70..130).contains(&moved.len()), "{}", moved.len());
        assert!(moved.iter().all(|&route| first(route, 10) == Some(9)));
    }
}

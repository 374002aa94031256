//! Bounds each server's share of this host's reads from the shared cache.
//!
//! Hashing spreads a snapshot's chunks over all servers, but not evenly if the chunks are few, and every
//! host that starts the snapshot repeats the same skew. Any four of a chunk's five servers will do, so a
//! read spares the busiest of them if that one is over the bound.

/// A server is spared once it has had this percentage of the mean.
const BOUND_PERCENT: u64 = 105;
/// All counts are halved when their mean reaches this, so that they follow recent reads.
const MAX_MEAN: u64 = 1024;

/// How many stripes each server has lately been asked for.
pub(super) struct Loads(Vec<u64>);

impl Loads {
    pub fn new(servers: usize) -> Self {
        Self(vec![0; servers])
    }

    /// Counts the read of one chunk from its `servers`, and returns the one to spare, if `may_spare` and
    /// there is one.
    pub fn note_read(&mut self, servers: &[usize], may_spare: bool) -> Option<usize> {
        servers.iter().for_each(|&server| self.0[server] += 1);
        let (total, count) = (self.0.iter().sum::<u64>(), self.0.len() as u64);
        let busiest = servers.iter().copied().max_by_key(|&server| self.0[server]);
        let spared =
            busiest.filter(|&it| may_spare && self.0[it] * count * 100 > total * BOUND_PERCENT);
        spared.into_iter().for_each(|server| self.0[server] -= 1);
        if total >= count * MAX_MEAN {
            self.0.iter_mut().for_each(|load| *load /= 2);
        }
        spared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The busiest server's load over the mean, in percent, for the worst of many hot snapshots.
    fn worst_skew(servers: usize, chunks: usize, may_spare: bool) -> u64 {
        let skew = |seed| {
            let (mut random, mut loads) = (fastrand::Rng::with_seed(seed), Loads::new(servers));
            for _ in 0..chunks {
                loads.note_read(&random.choose_multiple(0..servers, 5), may_spare);
            }
            loads.0.iter().max().unwrap() * 100 * servers as u64 / loads.0.iter().sum::<u64>()
        };
        (0..200).map(skew).max().unwrap()
    }

    #[test]
    fn no_server_gets_over_a_quarter_more_than_the_mean_where_hashing_alone_would_give_it_that() {
        for (servers, chunks) in [(10, 50), (20, 128), (64, 512)] {
            let [bounded, unbounded] = [true, false].map(|it| worst_skew(servers, chunks, it));
            assert!(bounded <= 125 && unbounded > 125, "{servers} servers: {bounded}, {unbounded}");
        }
    }

    #[test]
    fn five_servers_are_all_asked_each_time() {
        let mut loads = Loads::new(5);
        assert!((0..5000).all(|_| loads.note_read(&[0, 1, 2, 3, 4], true).is_none()));
    }
}

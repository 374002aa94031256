//! The chunk cache that hosts share. Each chunk is stored as five stripes on five servers, and a
//! read uses the first four that answer. So one server that is slow or gone costs nothing.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::loads::Loads;
use super::server::Server;
use super::stripes::{self, NEEDED, TOTAL};
use crate::chunk::Chunk;
use crate::{ChunkId, Error, Result};

const MAX_SERVERS: usize = 256;
/// How long a read waits for four servers before it asks the fifth, which it had spared.
const SPARING_LIMIT: Duration = Duration::from_millis(5);

/// The addresses of the shared cache's servers: none, or at least five different ones. They may
/// hold passwords, so `Debug` shows only their number.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheServers(Vec<String>);

impl CacheServers {
    pub fn new(addresses: Vec<String>) -> Result<Self> {
        let addresses: Vec<String> = addresses.iter().map(|it| it.trim().to_owned()).collect();
        if !addresses.is_empty() && !(TOTAL..=MAX_SERVERS).contains(&addresses.len()) {
            return Err(Error::Invalid(format!("it takes {TOTAL} to {MAX_SERVERS} servers")));
        }
        let mut names = HashSet::new();
        for (number, address) in (1..).zip(&addresses) {
            let problem = match Server::new(address).map(|server| names.insert(server.name)) {
                Some(true) => continue,
                Some(false) => "is listed twice",
                None => {
                    "must be written as HOST:PORT or redis://[:PASSWORD@]HOST:PORT, with the password percent-encoded"
                }
            };
            return Err(Error::Invalid(format!("server {number} {problem}")));
        }
        Ok(Self(addresses))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Debug for CacheServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} servers", self.len())
    }
}

/// The client of the shared cache.
pub(super) struct SharedCache {
    pub config: CacheServers,
    servers: Vec<Arc<Server>>,
    loads: Mutex<Loads>,
}

/// The replies that have arrived for one chunk so far.
#[derive(Default)]
struct StripeReplies {
    stripes: Vec<Vec<u8>>,
    /// The server that each of `stripes` came from.
    holders: Vec<usize>,
    /// The servers that answered, and had no stripe.
    lacking: Vec<usize>,
    /// How many servers have answered or failed.
    answered: usize,
    chunk: Option<Chunk>,
}

/// The chunks whose stripes are to be read, by the index of their server.
type Reads = HashMap<usize, Vec<ChunkId>>;

/// The stripes to write, by the index of their server.
type Writes = HashMap<usize, Vec<(ChunkId, Vec<u8>)>>;

impl SharedCache {
    pub fn new(config: &CacheServers) -> Option<Self> {
        let servers: Vec<_> =
            config.0.iter().filter_map(|it| Server::new(it)).map(Arc::new).collect();
        let loads = Mutex::new(Loads::new(servers.len()));
        (servers.len() >= TOTAL).then(|| Self { config: config.clone(), servers, loads })
    }

    /// Describes the servers that are down.
    pub fn down(&self) -> Vec<String> {
        self.servers.iter().filter(|it| it.is_down()).map(|it| it.describe()).collect()
    }

    /// Returns those of the chunks that the cache has, as soon as no outstanding reply can change
    /// the result.
    pub async fn get(self: &Arc<Self>, ids: Vec<ChunkId>) -> Vec<Chunk> {
        let (reply, found) = oneshot::channel();
        tokio::spawn(self.clone().gather(ids, reply));
        found.await.unwrap_or_default()
    }

    /// Writes the stripes of `chunks` in the background.
    pub fn put(self: Arc<Self>, chunks: Vec<Chunk>) -> JoinHandle<()> {
        tokio::spawn(async move {
            let mut writes = Writes::new();
            for chunk in chunks {
                for (server, stripe) in self.servers_for(chunk.id()).zip(stripes::split(&chunk)) {
                    writes.entry(server).or_default().push((chunk.id(), stripe));
                }
            }
            self.write(writes).await;
        })
    }

    /// Asks the servers for stripes, and sends the chunks to `reply`. It then waits for the
    /// remaining servers, and rewrites the stripes that turned out to be lost or wrong.
    async fn gather(self: Arc<Self>, ids: Vec<ChunkId>, reply: oneshot::Sender<Vec<Chunk>>) {
        let (requests, mut spared) = self.plan_reads(&ids);
        let ask = |(number, ids): (usize, Vec<ChunkId>)| {
            let server = self.servers[number].clone();
            async move { (number, server.get(&ids).await, ids) }
        };
        let mut answers: FuturesUnordered<_> = requests.into_iter().map(ask).collect();
        let mut all: HashMap<_, _> =
            ids.into_iter().map(|id| (id, StripeReplies::default())).collect();
        let (mut reply, mut sparing) = (Some(reply), pin!(sleep(SPARING_LIMIT)));
        loop {
            let (server, stripes, ids) = tokio::select! {
                biased;
                Some(answer) = answers.next() => answer,
                () = &mut sparing, if reply.is_some() && !spared.is_empty() => {
                    spared.values_mut().for_each(|ids| ids.retain(|id| !all[id].is_settled()));
                    answers.extend(spared.drain().map(ask));
                    continue;
                }
                else => break,
            };
            let mut stripes = stripes.into_iter().flatten();
            for id in ids {
                let stripe = stripes.next();
                if stripe.as_ref().is_none_or(Vec::is_empty) {
                    sparing.as_mut().reset(tokio::time::Instant::now());
                }
                all.entry(id).or_default().add(id, server, stripe);
            }
            if let Some(reply) = reply.take_if(|_| all.values().all(StripeReplies::is_settled)) {
                let _ = reply.send(all.values().filter_map(|it| it.chunk.clone()).collect());
                // Let the caller run before the repairs.
                tokio::task::yield_now().await;
            }
        }
        let mut writes = Writes::new();
        all.into_values().for_each(|replies| replies.queue_repairs(&mut writes));
        self.write(writes).await;
    }

    /// Returns the reads to make at once, and those that are made only if the others do not suffice.
    fn plan_reads(&self, ids: &[ChunkId]) -> (Reads, Reads) {
        let (mut first, mut later) = (Reads::new(), Reads::new());
        for &id in ids {
            let servers = Vec::from_iter(self.servers_for(id));
            let are_up = !servers.iter().any(|&server| self.servers[server].is_down());
            let spared = self.loads.lock().note_read(&servers, are_up);
            for server in servers {
                let reads = if spared == Some(server) { &mut later } else { &mut first };
                reads.entry(server).or_default().push(id);
            }
        }
        (first, later)
    }

    async fn write(&self, writes: Writes) {
        let puts: Vec<_> =
            writes.into_iter().map(|(n, it)| self.servers[n].clone().put(it)).collect();
        join_all(puts).await;
    }

    /// The five servers of a chunk, by rendezvous hashing. A server that joins or leaves moves at
    /// most one stripe of a chunk.
    fn servers_for(&self, id: ChunkId) -> impl Iterator<Item = usize> + use<> {
        let rank = |server: &Server| *blake3::keyed_hash(&id.0, server.name.as_bytes()).as_bytes();
        let mut numbers: Vec<usize> = (0..self.servers.len()).collect();
        numbers.sort_by_cached_key(|&number| rank(&self.servers[number]));
        numbers.into_iter().take(TOTAL)
    }
}

impl StripeReplies {
    /// Records one server's reply. `stripe` is `None` if the server gave no answer.
    fn add(&mut self, id: ChunkId, server: usize, stripe: Option<Vec<u8>>) {
        self.answered += 1;
        match stripe {
            None => {}
            Some(stripe) if stripe.is_empty() => self.lacking.push(server),
            Some(stripe) => {
                self.stripes.push(stripe);
                self.holders.push(server);
                self.chunk = self.chunk.take().or_else(|| stripes::join(id, &self.stripes));
            }
        }
    }

    /// Whether the chunk has been found, or can no longer be found.
    fn is_settled(&self) -> bool {
        let outstanding = TOTAL - self.answered;
        self.chunk.is_some() || outstanding == 0 || self.stripes.len() + outstanding < NEEDED
    }

    /// If the chunk was found, adds its missing or wrong stripes to `writes`.
    fn queue_repairs(mut self, writes: &mut Writes) {
        let Some(chunk) = self.chunk else { return };
        let mut unplaced = stripes::split(&chunk);
        for (stripe, server) in self.stripes.iter().zip(self.holders) {
            match unplaced.iter().position(|right| right == stripe) {
                Some(position) => drop(unplaced.swap_remove(position)),
                None => self.lacking.push(server),
            }
        }
        for (server, stripe) in self.lacking.into_iter().zip(unplaced) {
            writes.entry(server).or_default().push((chunk.id(), stripe));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(ports: impl Iterator<Item = u16>) -> Result<CacheServers> {
        CacheServers::new(ports.map(|port| format!("127.0.0.1:{port}")).collect())
    }

    #[test]
    fn a_new_server_takes_its_share_and_at_most_one_stripe_of_a_chunk() {
        let old = SharedCache::new(&servers(1..10).unwrap()).unwrap();
        let new = SharedCache::new(&servers((1..11).rev()).unwrap()).unwrap();
        let moved = (0..1000u32).map(|number| {
            let id = ChunkId::of(&number.to_le_bytes());
            let names = |cache: &SharedCache| -> HashSet<String> {
                cache.servers_for(id).map(|server| cache.servers[server].name.clone()).collect()
            };
            assert_eq!(names(&new).len(), TOTAL);
            names(&new).difference(&names(&old)).count()
        });
        let moved: Vec<usize> = moved.collect();
        assert!(moved.iter().all(|&count| count <= 1));
        assert!((450..550).contains(&moved.iter().sum::<usize>()));
    }

    #[test]
    fn too_few_servers_or_one_twice_are_refused() {
        assert!(servers(0..0).is_ok() && servers(1..5).is_err());
        let error = servers((1..5).chain([2])).unwrap_err();
        assert_eq!(error.to_string(), "server 5 is listed twice");
    }
}

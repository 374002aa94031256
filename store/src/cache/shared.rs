//! A cache that hosts share. Each chunk lies in stripes on five servers, and a read takes the first
//! four that answer. So one server that is slow or gone costs nothing.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::server::Server;
use super::stripes::{self, NEEDED, TOTAL};
use crate::chunk::Chunk;
use crate::{ChunkId, Error, Result};

const MAX_SERVERS: usize = 256;

/// No server, or at least five different ones. Their addresses may hold passwords.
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
                None => "must be written as HOST:PORT or redis://[:PASSWORD@]HOST:PORT",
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

pub(super) struct SharedCache {
    pub config: CacheServers,
    servers: Vec<Arc<Server>>,
}

/// What has come of one chunk so far.
#[derive(Default)]
struct Gathered {
    stripes: Vec<Vec<u8>>,
    /// The server that each came from.
    holders: Vec<usize>,
    /// Those that answered, and had none.
    lacking: Vec<usize>,
    heard: usize,
    chunk: Option<Chunk>,
}

type Writes = HashMap<usize, Vec<(ChunkId, Vec<u8>)>>;

impl SharedCache {
    pub fn new(config: &CacheServers) -> Option<Self> {
        let servers: Vec<_> =
            config.0.iter().filter_map(|it| Server::new(it)).map(Arc::new).collect();
        (servers.len() >= TOTAL).then(|| Self { config: config.clone(), servers })
    }

    pub fn down(&self) -> Vec<String> {
        self.servers.iter().filter(|it| it.is_down()).map(|it| it.describe()).collect()
    }

    /// Returns those of the chunks that it has, as soon as no answer that is still out can matter.
    pub async fn get(self: &Arc<Self>, ids: Vec<ChunkId>) -> Vec<Chunk> {
        let (reply, found) = oneshot::channel();
        tokio::spawn(self.clone().gather(ids, reply));
        found.await.unwrap_or_default()
    }

    pub fn put(self: Arc<Self>, chunks: Vec<Chunk>) -> JoinHandle<()> {
        tokio::spawn(async move {
            let mut writes = Writes::new();
            for chunk in chunks {
                for (server, stripe) in self.homes(chunk.id()).zip(stripes::split(&chunk)) {
                    writes.entry(server).or_default().push((chunk.id(), stripe));
                }
            }
            self.write(writes).await;
        })
    }

    /// Goes on after its reply, to put back the stripes that turn out lost or wrong.
    async fn gather(self: Arc<Self>, ids: Vec<ChunkId>, reply: oneshot::Sender<Vec<Chunk>>) {
        let mut questions: HashMap<usize, Vec<ChunkId>> = HashMap::new();
        for &id in &ids {
            self.homes(id).for_each(|server| questions.entry(server).or_default().push(id));
        }
        let ask = |(number, ids): (usize, Vec<ChunkId>)| {
            let server = self.servers[number].clone();
            async move { (number, server.get(&ids).await, ids) }
        };
        let mut answers: FuturesUnordered<_> = questions.into_iter().map(ask).collect();
        let mut all: HashMap<_, _> = ids.into_iter().map(|id| (id, Gathered::default())).collect();
        let mut reply = Some(reply);
        while let Some((server, stripes, ids)) = answers.next().await {
            let mut stripes = stripes.into_iter().flatten();
            for id in ids {
                all.entry(id).or_default().add(id, server, stripes.next());
            }
            if let Some(reply) = reply.take_if(|_| all.values().all(Gathered::is_settled)) {
                let _ = reply.send(all.values().filter_map(|it| it.chunk.clone()).collect());
                // The caller goes first.
                tokio::task::yield_now().await;
            }
        }
        let mut writes = Writes::new();
        all.into_values().for_each(|gathered| gathered.mend(&mut writes));
        self.write(writes).await;
    }

    async fn write(&self, writes: Writes) {
        let puts: Vec<_> =
            writes.into_iter().map(|(n, it)| self.servers[n].clone().put(it)).collect();
        join_all(puts).await;
    }

    /// Rendezvous hashing: a server that joins or leaves takes one stripe of a chunk at most.
    fn homes(&self, id: ChunkId) -> impl Iterator<Item = usize> + use<> {
        let rank = |server: &Server| *blake3::keyed_hash(&id.0, server.name.as_bytes()).as_bytes();
        let mut numbers: Vec<usize> = (0..self.servers.len()).collect();
        numbers.sort_by_cached_key(|&number| rank(&self.servers[number]));
        numbers.into_iter().take(TOTAL)
    }
}

impl Gathered {
    /// `stripe` is `None` if the server gave no answer.
    fn add(&mut self, id: ChunkId, server: usize, stripe: Option<Vec<u8>>) {
        self.heard += 1;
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

    fn is_settled(&self) -> bool {
        let unheard = TOTAL - self.heard;
        self.chunk.is_some() || unheard == 0 || self.stripes.len() + unheard < NEEDED
    }

    fn mend(mut self, writes: &mut Writes) {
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
                cache.homes(id).map(|home| cache.servers[home].name.clone()).collect()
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

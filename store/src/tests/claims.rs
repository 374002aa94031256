//! Several hosts claim one volume at once, on a clock that is simulated.

use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;

use super::*;

/// A back end whose requests and replies each take a random time.
struct Slow(Memory, Mutex<Rng>);

impl Slow {
    async fn delay<T>(&self, operation: impl Future<Output = T>) -> T {
        let [there, back] = [(); 2].map(|()| Duration::from_millis(self.1.lock().u64(..20)));
        sleep(there).await;
        let result = operation.await;
        sleep(back).await;
        result
    }
}

#[async_trait]
impl Backend for Slow {
    fn identity(&self) -> String {
        self.0.identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.delay(self.0.read(key, range)).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.delay(self.0.write(key, bytes)).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.delay(self.0.create(key, bytes)).await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        self.delay(self.0.list(folder, prefix)).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.delay(self.0.rename(from, to)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.delay(self.0.delete(key)).await
    }
}

#[test]
fn at_most_one_of_several_hosts_gets_a_volume_and_the_others_leave_no_claim() {
    block_on(async {
        tokio::time::pause();
        let mut rounds_with_a_winner = 0;
        for seed in 0..200 {
            let backend = Arc::new(Slow(Memory::default(), Rng::with_seed(seed).into()));
            let store = handle(backend, KeySource::None);
            let claim_as = async |volume: &str, holder: String| {
                let claim = ClaimId::new(volume.parse().unwrap()).unwrap();
                match store.claim(&claim, &holder).await {
                    Ok(()) => Some((claim, holder)),
                    Err(Error::VolumeInUse { .. }) => None,
                    Err(error) => panic!("{error}"),
                }
            };
            claim_as("data2", "the holder of another volume".to_owned()).await.unwrap();
            let results = join_all((0..4).map(|host| claim_as("data", format!("{host}")))).await;
            let winners: Vec<_> = results.into_iter().flatten().collect();
            assert!(winners.len() <= 1, "seed {seed}");
            assert_eq!(store.claims(Some(&"data".parse().unwrap())).await.unwrap(), winners);
            rounds_with_a_winner += winners.len();
        }
        assert!(rounds_with_a_winner > 180, "{rounds_with_a_winner}");
    });
}

//! Claims, which give one writer a volume, whichever host the writer is on.
//!
//! A writer stores its claim, and then lists the volume's claims. It has the volume only if its own
//! is the only one. So of two writers that overlap, at least one sees the other and withdraws.
//!
//! A claim never runs out, unlike a lease. A host that is down may have synced writes that the store
//! lacks, and another writer must not go on without them unless a user says so.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::error::optional;
use crate::id::{self, LeaseId};
use crate::{Error, Name, Result, Store, key};

/// The most bytes of a claim's text.
const MAX_HOLDER: u64 = 512;
/// How often a writer tries when another has claimed the volume at the same moment.
const ATTEMPTS: u32 = 4;

/// Identifies one claim on one volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimId {
    pub volume: Name,
    /// Random hex digits.
    pub token: Name,
}

impl ClaimId {
    pub fn new(volume: Name) -> Result<Self> {
        Ok(Self { volume, token: LeaseId(id::random()).to_string().parse()? })
    }

    fn key(&self) -> String {
        format!("{}/{}@{}", key::CLAIMS, self.volume, self.token)
    }

    fn parse(file: &str) -> Option<Self> {
        let (volume, token) = file.split_once('@')?;
        Some(Self { volume: volume.parse().ok()?, token: token.parse().ok()? })
    }
}

impl Store {
    /// Takes the volume for `holder`, a phrase such as "the VM db on host1", or fails with
    /// `Error::VolumeInUse`. After any other failure the claim may exist, so release it.
    pub async fn claim(&self, claim: &ClaimId, holder: &str) -> Result<()> {
        let mut attempts_left = ATTEMPTS;
        loop {
            self.refuse_if_claimed_by_another(claim).await?;
            self.backend().write(&claim.key(), holder.to_owned().into()).await?;
            let Err(refusal) = self.refuse_if_claimed_by_another(claim).await else {
                return Ok(());
            };
            self.release_claim(claim).await?;
            attempts_left -= 1;
            if attempts_left == 0 {
                return Err(refusal);
            }
            // The other writer may have withdrawn too. A random delay lets one of them go first.
            sleep(Duration::from_millis(id::random::<1>()[0].into())).await;
        }
    }

    /// Takes a volume for an operation that releases it at its end.
    pub async fn claim_briefly(&self, volume: &Name, operation: &str) -> Result<ClaimId> {
        let claim = ClaimId::new(volume.clone())?;
        let claimed = self.claim(&claim, operation).await;
        if claimed.is_err() {
            // The claim may have been written, and no host would ever release it.
            let _ = self.release_claim(&claim).await;
        }
        claimed.map(|()| claim)
    }

    /// Whether the claim is still in the store. It is not once a user has unlocked the volume.
    pub async fn has_claim(&self, claim: &ClaimId) -> Result<bool> {
        Ok(self.holder_of(claim).await?.is_some())
    }

    pub async fn release_claim(&self, claim: &ClaimId) -> Result<()> {
        self.backend().delete(&claim.key()).await
    }

    /// The claims on one volume, or on all, each with its holder.
    pub async fn claims(&self, volume: Option<&Name>) -> Result<Vec<(ClaimId, String)>> {
        let prefix = volume.map(|volume| format!("{volume}@")).unwrap_or_default();
        let mut claims = Vec::new();
        for entry in self.backend().list(key::CLAIMS, &prefix).await? {
            let Some(claim) = ClaimId::parse(&entry.file) else { continue };
            claims.extend(self.holder_of(&claim).await?.map(|holder| (claim, holder)));
        }
        Ok(claims)
    }

    async fn refuse_if_claimed_by_another(&self, own: &ClaimId) -> Result<()> {
        match self.claims(Some(&own.volume)).await?.into_iter().find(|(claim, _)| claim != own) {
            Some((_, holder)) => Err(Error::VolumeInUse { name: own.volume.clone(), holder }),
            None => Ok(()),
        }
    }

    /// The claim's text, without the characters that a terminal would act on.
    async fn holder_of(&self, claim: &ClaimId) -> Result<Option<String>> {
        let text = optional(self.backend().read(&claim.key(), 0..MAX_HOLDER).await)?;
        Ok(text.map(|text| String::from_utf8_lossy(&text).replace(char::is_control, " ")))
    }
}

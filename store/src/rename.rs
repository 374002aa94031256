//! Tagging, changing keys and keeping maps. Each writes a new manifest for data that is already stored.

use std::collections::BTreeMap;

use mvm_api::Rekeyed;

use crate::crypto::Unwrapped;
use crate::error::unless_damaged;
use crate::read::run_concurrently;
use crate::{
    Draft, Error, Header, IfTaken, Labels, Listing, Manifest, MapReader, MapRoot, Name, Namespace,
    Progress, Result, Snapshot, Store,
};

impl Store {
    /// Gives a snapshot a second name, with its own labels and `labels`. If that takes the name
    /// from another snapshot, which may be the last sound one, all of this snapshot is read back
    /// first.
    pub async fn tag(
        &self,
        Snapshot { name: original, mut manifest }: Snapshot,
        name: Name,
        labels: Labels,
        if_taken: IfTaken,
    ) -> Result<Snapshot> {
        let is_new_name = name != original;
        if is_new_name {
            manifest.labels = manifest.labels.inherit();
        }
        manifest.labels = manifest.labels.with(labels)?;
        let mut draft = self.draft(name, if_taken).await?;
        self.adopt_all(&mut draft, &manifest).await?;
        if is_new_name && draft.replaces_a_name() {
            draft.check_maps(&manifest.maps, &Progress::default()).await?;
        }
        Ok(draft.publish(manifest, None).await?.snapshot)
    }

    /// Re-encrypts each manifest that this handle's key opens with the key of `new`, a handle on
    /// the same store. No other object changes. If this is cut off, running it again does the rest.
    pub async fn change_key(&self, new: &Self) -> Result<Rekeyed> {
        let (Some(old), Some(tenant)) = (self.tenant().await?, new.tenant().await?) else {
            let how = "give the old key with --key and the new one as the argument";
            return Err(Error::Invalid(format!(
                "{how}; to encrypt or decrypt, use `mvm snapshot copy --to-key`"
            )));
        };
        let (_, trial) = tenant.new_data_key().await?;
        if let Unwrapped::Key(_) = old.unwrap(&trial, &self.shared_state.data_keys).await? {
            return Err(Error::Invalid("the old key and the new one are the same".to_owned()));
        }
        let listings = self.list_all().await?;
        let unreadable = listings.iter().flat_map(|listing| &listing.unreadable);
        let mut report = Rekeyed {
            failures: unreadable.map(|(_, it)| it.to_string()).collect(),
            ..Rekeyed::default()
        };
        let counts =
            [&mut report.snapshots, &mut report.images, &mut report.volumes, &mut report.vms];
        for (Listing { headers, .. }, count) in listings.into_iter().zip(counts) {
            for outcome in
                run_concurrently(headers, |it| async move { Ok(self.reencrypt(new, it).await) })
                    .await?
            {
                match outcome {
                    Ok(true) => *count += 1,
                    Ok(false) => report.already += 1,
                    Err(error) if error.is_locked() => report.others += 1,
                    Err(error) => report.failures.push(error.to_string()),
                }
            }
        }
        Ok(report)
    }

    /// Re-encrypts one manifest with the key of `new`. Returns false if it has that key already.
    async fn reencrypt(&self, new: &Self, header: Header) -> Result<bool> {
        let Snapshot { name, manifest } = match self.open(&header).await {
            Err(error) if error.is_locked() => return new.open(&header).await.map(|_| false),
            other => other?,
        };
        // A volume's holder writes it with the key that the holder was started with. And if this
        // wrote an older manifest over the holder's, that would undo its writes.
        let claim = match header.space {
            Namespace::Volumes => Some(self.claim_briefly(&name, "a change of key").await?),
            _ => None,
        };
        let republished = self.republish(new, &header, manifest).await;
        if let Some(claim) = claim {
            self.release_claim(&claim).await?;
        }
        republished.map(|()| true)
    }

    /// Writes `manifest` again with the key of `new`, unless its name has changed since `header`.
    async fn republish(&self, new: &Self, header: &Header, manifest: Manifest) -> Result<()> {
        let name = &header.name;
        let mut draft = new
            .in_namespace(header.space)
            .draft_over(Some(header.clone()), name.clone(), IfTaken::Replace)
            .await?;
        self.adopt_all(&mut draft, &manifest).await?;
        if !self.still_has(header).await? {
            let error =
                Error::Invalid(format!("{name} was replaced or removed meanwhile; run this again"));
            return Err(draft.discard(error).await);
        }
        draft.publish(manifest, None).await.map(drop)
    }

    /// Writes a manifest of maps that are stored already, under a name that only the caller writes.
    /// If the name has the same content already, it stays as it is, with the key that it has now.
    pub async fn keep_maps(&self, name: Name, maps: BTreeMap<String, MapRoot>) -> Result<()> {
        let manifest = Manifest::of(maps);
        if unless_damaged(self.header(&name).await)?
            .flatten()
            .is_some_and(|it| it.id == manifest.id())
        {
            return Ok(());
        }
        let mut draft = self.draft_own(name).await?;
        self.adopt_all(&mut draft, &manifest).await?;
        draft.publish(manifest, None).await.map(drop)
    }

    async fn adopt_all(&self, draft: &mut Draft, manifest: &Manifest) -> Result<()> {
        for root in manifest.maps.values() {
            draft.adopt(&MapReader::new(self.clone(), root.clone())).await?;
        }
        Ok(())
    }
}

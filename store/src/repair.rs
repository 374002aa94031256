//! The methods of `Draft` that keep damage in the store out of a new snapshot. They read older maps
//! back, and copy the maps that are damaged.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::{Stream, stream};

use crate::map::{self, Base, HostCopy, PageSource, Scope};
use crate::{Draft, MapReader, MapRoot, PageRun, Progress, Result};

impl Draft {
    /// Reads the pages of `map` that are in `scope` from the store itself, with the nodes above
    /// them, and fails if any is damaged. No chunk is read twice for one draft.
    async fn check_map(
        &mut self,
        map: &MapReader,
        scope: Scope,
        progress: &Progress,
    ) -> Result<()> {
        map::check(&self.verifier(), map, scope, progress).await
    }

    /// Reads all pages and nodes of the maps that are to be published from the store itself, and
    /// fails if any is damaged.
    pub async fn check_maps(
        &mut self,
        maps: &BTreeMap<String, MapRoot>,
        progress: &Progress,
    ) -> Result<()> {
        for root in maps.values() {
            let map = MapReader::new(self.store.clone(), root.clone());
            self.check_map(&map, Scope::Whole, progress).await?;
        }
        Ok(())
    }

    /// Like `check_maps`, for the pages of one map that are in `scope`.
    pub async fn read_back(
        &mut self,
        root: &MapRoot,
        scope: Scope,
        progress: &Progress,
    ) -> Result<()> {
        self.check_map(&MapReader::new(self.store.clone(), root.clone()), scope, progress).await
    }

    /// Whether this draft can refer to `map`: the map is in this store, and its pages in `scope`
    /// are sound there. If so, the map is added to the draft's lease. If not, pass it to
    /// `write_map_afresh`.
    pub async fn can_build_on(
        &mut self,
        map: &MapReader,
        scope: Scope,
        progress: &Progress,
    ) -> Result<bool> {
        if !self.can_share(map) {
            return Ok(false);
        }
        let checked = match self.adopt(map).await {
            Ok(()) => self.check_map(map, scope, progress).await,
            failed => failed,
        };
        match checked {
            Err(error) if error.is_damage() => {
                tracing::warn!("{} will not refer to a damaged map: {error}", self.name);
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    /// Like `write_map`, but the pages of `base` are copied and never referred to. They come from
    /// `copy` where it has them. This fails if a needed page is neither in `copy` nor sound in the
    /// store.
    pub async fn write_map_afresh(
        &mut self,
        (base, copy): (&MapReader, Option<Arc<HostCopy>>),
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot> {
        let source = Base::Foreign(PageSource::new(base.clone(), copy));
        self.write_over(base.root().pages(), source, changes, progress).await
    }

    /// Rewrites each of `maps` that uses a pack in which this draft has found damage. Such a map is
    /// sound, but it would keep the pack from being collected, and `verify` would name it.
    pub async fn leave_damaged_packs(
        &mut self,
        maps: &mut BTreeMap<String, MapRoot>,
        progress: &Progress,
    ) -> Result<()> {
        let damaged = self.verifier().damaged_packs();
        if damaged.is_empty() {
            return Ok(());
        }
        self.dedup.forget(self.store.space());
        for root in maps.values_mut() {
            let map = MapReader::new(self.store.clone(), root.clone());
            if map.pack_use().await?.0.keys().any(|pack| damaged.contains(pack)) {
                *root = self.write_map_afresh((&map, None), stream::empty(), progress).await?;
            }
        }
        Ok(())
    }
}

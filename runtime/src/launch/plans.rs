//! The restore plans of the snapshots that were restored last.
//!
//! Every restore reads its manifest anew. If that has not changed, decoding the machine's state,
//! checking its CPU and hashing its id would only give the same results again.

use std::collections::VecDeque;

use mvm_snapshotter::{Contents, HostCpu, RestorePlan};
use mvm_store::{Manifest, Snapshot, SnapshotId};
use parking_lot::Mutex;

use crate::error::Result;

const MAX_PLANS: usize = 4;

/// The newest plan comes first.
#[derive(Default)]
pub struct RecentPlans(Mutex<VecDeque<(Manifest, SnapshotId, RestorePlan)>>);

impl RecentPlans {
    /// Returns the snapshot's id and its plan. Fails if `cpu` cannot run it.
    pub(super) fn get(
        &self,
        snapshot: &Snapshot,
        cpu: &HostCpu,
    ) -> Result<(SnapshotId, RestorePlan)> {
        let Manifest { maps, payload, .. } = &snapshot.manifest;
        let mut plans = self.0.lock();
        let known = plans.iter().find(|(it, ..)| it.payload == *payload && it.maps == *maps);
        if let Some((_, id, plan)) = known {
            return Ok((*id, plan.clone()));
        }
        let plan = RestorePlan::new(snapshot, Contents::of(snapshot)?, cpu)?;
        let id = snapshot.manifest.id();
        plans.truncate(MAX_PLANS - 1);
        plans.push_front((snapshot.manifest.clone(), id, plan.clone()));
        Ok((id, plan))
    }
}

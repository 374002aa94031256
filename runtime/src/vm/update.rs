//! Changes the rate limits and the balloon of a VM that runs.

use std::num::NonZeroU64;
use std::time::Duration;

use mvm_api::{Limits, RateLimit, UpdateVm};
use mvm_vmm::{Limit, MachineConfig, PAGE_SIZE, Rate, RateLimits};

use super::VmView;
use crate::error::{Error, Result};
use crate::settings::optional_duration;

const SECOND_MS: NonZeroU64 = NonZeroU64::new(1000).unwrap();

/// Checks all of `request`, and then applies the parts that concern the VMM. Returns the change to the
/// time to live, if there is one: `Some(None)` lifts the limit. Also returns the new rate limits.
pub(super) async fn apply(
    vm: &VmView,
    request: UpdateVm,
) -> Result<(Option<Option<Duration>>, Option<RateLimits>)> {
    if request == UpdateVm::default() {
        return Err(Error::Invalid("give ttl_ms, limits, balloon_bytes or outbound".to_owned()));
    }
    let (layout, limits) = (&vm.record.source.layout, request.limits);
    let ttl = request.ttl_ms.map(|millis| optional_duration("ttl_ms", millis)).transpose()?;
    check_limits(limits, layout.disks.len())?;
    let pages = request.balloon_bytes.map(|it| balloon_pages(it, layout.config)).transpose()?;
    if pages.is_some() || limits != Limits::default() {
        let old = vm.vmm()?.call("reach", |vmm| vmm.status()).await?;
        if pages.is_some() && old.balloon.is_none() {
            return Err(Error::Invalid(format!("the VM {} has no balloon", vm.name)));
        }
        let limits = apply_limits(limits, &old.limits, layout.disks.len())?;
        let new = limits.clone();
        let update = move |vmm: mvm_vmm::Vmm| {
            pages.into_iter().try_for_each(|pages| vmm.set_balloon(pages))?;
            vmm.set_limits(limits)
        };
        vm.vmm()?.call("update", update).await?;
        return Ok((ttl, Some(new)));
    }
    Ok((ttl, None))
}

fn balloon_pages(bytes: u64, config: MachineConfig) -> Result<u32> {
    let pages =
        u32::try_from(bytes / PAGE_SIZE as u64).ok().filter(|&pages| pages < config.pages());
    pages.ok_or_else(|| {
        Error::Invalid("the balloon must be smaller than the VM's memory".to_owned())
    })
}

fn check_limits(limits: Limits, disks: usize) -> Result<()> {
    if disks == 0 && limits.disk_ops.flatten().or(limits.disk_bytes.flatten()).is_some() {
        return Err(Error::Invalid("the VM has no disk to limit".to_owned()));
    }
    Ok(())
}

/// Returns the VMM's limits `old` with the API's `changes`, for a machine with so many disks.
pub(crate) fn apply_limits(changes: Limits, old: &RateLimits, disks: usize) -> Result<RateLimits> {
    check_limits(changes, disks)?;
    let rate = |RateLimit { per_second, burst }| Rate {
        amount: per_second,
        period_ms: SECOND_MS,
        burst: burst.unwrap_or(per_second),
        bonus: 0,
    };
    let change = |old: Limit, [operations, bytes]: [Option<Option<RateLimit>>; 2]| Limit {
        operations: operations.map_or(old.operations, |new| new.map(rate)),
        bytes: bytes.map_or(old.bytes, |new| new.map(rate)),
    };
    let old_disk = old.disks.first().copied().unwrap_or_default();
    let disk = change(old_disk, [changes.disk_ops, changes.disk_bytes]);
    let net = change(old.to_guest, [changes.net_ops, changes.net_bytes]);
    Ok(RateLimits { disks: vec![disk; disks], to_guest: net, from_guest: net })
}

/// The API's form of limits that `apply_limits` has made.
pub(super) fn describe_limits(limits: &RateLimits) -> Limits {
    let (disk, net) = (limits.disks.first().copied().unwrap_or_default(), limits.to_guest);
    let [disk_ops, disk_bytes, net_ops, net_bytes] =
        [disk.operations, disk.bytes, net.operations, net.bytes].map(|rate| {
            rate.map(|it| Some(RateLimit { per_second: it.amount, burst: Some(it.burst) }))
        });
    Limits { disk_ops, disk_bytes, net_ops, net_bytes }
}

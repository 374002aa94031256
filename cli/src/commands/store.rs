//! `mvm store`: measures, verifies and garbage-collects the store, and formats the results as text.

use std::process::ExitCode;

use anyhow::Result;
use mvm_api::{
    CacheInfo, CollectStore, Name, Problem, StoreCollected, StoreStats, StoreVerified, TierStats,
    VerifyStore,
};
use mvm_client::Client;
use mvm_wire::units::size;

use super::{exit_status, millis, success};
use crate::args::Store;
use crate::output::{self, Output};
use crate::progress::with_bar;

const EMPTY_STORE_WARNING: &str = "the store holds nothing; check its URL, and that it is mounted";

pub async fn run(client: &Client, out: Output, command: Store) -> Result<ExitCode> {
    match command {
        Store::Stats => {
            let found = client.get_store().await?;
            if found.stats.stored_bytes + found.stats.expired_bytes == 0 {
                output::warn(EMPTY_STORE_WARNING);
            }
            out.show(&found, describe_stats).map(success)
        }
        Store::Verify { deep } => {
            let report = with_bar(client, "Verifying").verify_store(&VerifyStore { deep }).await?;
            if report.snapshots + report.images + report.packs == 0 {
                output::warn(EMPTY_STORE_WARNING);
            }
            if report.locked > 0 {
                output::warn(format!(
                    "the pages of {} went unchecked, for want of the right key; the packs were checked",
                    count(report.locked, "name")
                ));
            }
            exit_status(out.show(&report, describe_verified), report.problems.is_empty())
        }
        Store::Gc { grace, dry_run, clear_alarms } => {
            let request = CollectStore { grace_ms: grace.map(millis), dry_run, clear_alarms };
            let done = with_bar(client, "Collecting").collect_store(&request).await?;
            if !done.collected.store_exists {
                output::warn(EMPTY_STORE_WARNING);
            }
            if done.collected.noncurrent_bytes > 0 {
                output::warn(
                    "the bucket is versioned, so no space is freed until a lifecycle rule expires \
                     its noncurrent versions",
                );
            }
            let waiting = done.collected.expired_bytes + done.collected.waiting_bytes;
            if done.collected.store_was_full && waiting > 0 {
                output::warn(format!(
                    "the store was full, and {} is in its grace period; --grace 0 frees that now",
                    size(waiting)
                ));
            }
            if let Some(first) = done.collected.alarms.first() {
                output::print_error(&format!(
                    "deletion has stopped, since a host has read {}, such as {first}\n\
                     Find the host that had no lease from its log, then run `mvm store gc --clear-alarms`",
                    count(done.collected.alarms.len(), "expired object"),
                ));
            }
            exit_status(out.show(&done, describe_collected), done.collected.alarms.is_empty())
        }
        Store::RotateSalt => {
            let done = client.rotate_salt().await?;
            out.show(&done, |done| format!("The salt of {} is now {}", done.store, done.salt))
                .map(success)
        }
        Store::Forget => {
            let done = client.forget_store().await?;
            let verb = if done.was_known { "has forgotten the" } else { "knows of no" };
            out.show(&done, |done| format!("This host {verb} store in {}", done.store)).map(success)
        }
        Store::Caches => out.show(&client.get_caches().await?, describe_caches).map(success),
    }
}

/// Formats a number with its noun, such as `1 pack` or `2 packs`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe_stats(StoreStats { store, stats }: &StoreStats) -> String {
    output::fields([
        ("Store", Some(store.to_string())),
        (
            "Snapshots",
            Some(format!(
                "{}, with {} of memory and disks",
                stats.snapshots,
                size(stats.logical_bytes)
            )),
        ),
        ("Images", Some(stats.images.to_string())),
        ("Volumes", (stats.volumes > 0).then(|| stats.volumes.to_string())),
        ("Sleeping and ended VMs", (stats.vms > 0).then(|| stats.vms.to_string())),
        (
            "Stored",
            Some(format!("{}, in {}", size(stats.stored_bytes), count(stats.packs, "pack"))),
        ),
        ("Unused", Some(size(stats.unused_bytes))),
        ("Expired", Some(size(stats.expired_bytes))),
        (
            "Alarms",
            Some(stats.alarms.len())
                .filter(|&it| it > 0)
                .map(|it| format!("{it}; run `mvm store gc`")),
        ),
    ])
}

fn describe_collected(StoreCollected { dry_run, collected: it, .. }: &StoreCollected) -> String {
    let objects = |number, bytes| Some(format!("{}, in {}", size(bytes), count(number, "object")));
    output::fields([
        ("Dry run", dry_run.then(|| "nothing was changed, and this is what would be".to_owned())),
        ("Deleted", objects(it.deleted_objects, it.deleted_bytes)),
        ("Expired", objects(it.expired_objects, it.expired_bytes)),
        ("Kept as old versions", (it.noncurrent_bytes > 0).then(|| size(it.noncurrent_bytes))),
        ("Still in grace", Some(size(it.waiting_bytes))),
        (
            "Compacted",
            Some(format!(
                "{}, into {}",
                count(it.compacted_packs, "pack"),
                size(it.rewritten_bytes)
            )),
        ),
        ("Brought back", (it.revived_objects > 0).then(|| count(it.revived_objects, "object"))),
        ("Leases", Some(it.leases.to_string())),
    ])
}

fn describe_caches(info: &CacheInfo) -> String {
    let (chunks, used) =
        (&info.chunks, |bytes, limit| format!("{} of {}", size(bytes), size(limit)));
    let servers = match (chunks.servers, &chunks.servers_down[..]) {
        (0, _) => "no servers".to_owned(),
        (count, []) => format!("{count} servers"),
        (count, down) => format!("{count} servers; down: {}", down.join(", ")),
    };
    let row = |(name, tier, state): (&str, &TierStats, String)| {
        let known = |text: String| if tier.hits > 0 { text } else { "-".to_owned() };
        let rate =
            known(format!("{:.1}%", 100.0 * tier.hits as f64 / (tier.hits + tier.misses) as f64));
        let [p50, p99] = [tier.p50_ms, tier.p99_ms].map(|it| known(format!("{it:.2} ms")));
        [name.to_owned(), tier.hits.to_string(), tier.misses.to_string(), rate, p50, p99, state]
    };
    let tiers = [
        ("memory", &info.memory, used(info.memory_bytes, info.memory_budget_bytes)),
        ("disk", &chunks.disk, used(chunks.disk_bytes, chunks.disk_limit_bytes)),
        ("shared", &chunks.shared, servers),
        (
            "store",
            &chunks.store,
            format!("{} hedged, {} cold starts", chunks.hedged_requests, info.cold_starts),
        ),
    ];
    output::table_with_header(
        ["TIER", "HITS", "MISSES", "RATE", "P50", "P99", "STATE"],
        tiers.into_iter().map(row),
    )
}

fn describe_verified(report: &StoreVerified) -> String {
    let describe = |problem: &Problem| {
        let images = problem.images.iter().map(|name| format!("the image {name}"));
        let volumes = problem.volumes.iter().map(|name| format!("the volume {name}"));
        let vms = problem.vms.iter().map(|name| format!("the VM {name}"));
        let names: Vec<String> = problem
            .snapshots
            .iter()
            .map(Name::to_string)
            .chain(images)
            .chain(volumes)
            .chain(vms)
            .collect();
        let nobody = "no snapshot or image; if it is a working set's, `mvm snapshot record` makes that again";
        let users = if names.is_empty() { nobody.to_owned() } else { names.join(", ") };
        format!("{}\n  used by: {users}\n", problem.message)
    };
    format!(
        "{}Snapshots: {}, images: {}, volumes: {}, VMs: {}, packs: {}, read: {}, problems: {}",
        report.problems.iter().map(describe).collect::<String>(),
        report.snapshots,
        report.images,
        report.volumes,
        report.vms,
        report.packs,
        size(report.read_bytes),
        report.problems.len(),
    )
}

use std::process::ExitCode;

use anyhow::Result;
use mvm_service::types::{StoreStats, VerifyStore};
use mvm_store::{Name, Problem, Report};

use super::{success, success_if};
use crate::args::Store;
use crate::client::Client;
use crate::output::{self, Output};
use crate::units::size;

pub async fn run(client: &Client, out: Output, command: Store) -> Result<ExitCode> {
    match command {
        Store::Stats => out.show(&client.get("/store").await?, stats).map(success),
        Store::Verify { deep } => {
            let report: Report =
                client.post_long("/store/verify", &VerifyStore { deep }, "Verifying").await?;
            // A reader that leaves early must not turn a damaged store into a success.
            let shown = out.show(&report, verdict);
            if report.problems.is_empty() { shown.map(success) } else { Ok(success_if(false)) }
        }
    }
}

fn stats(StoreStats { store, stats }: &StoreStats) -> String {
    output::fields([
        ("Store", Some(store.to_string())),
        (
            "Snapshots",
            Some(format!("{}, with {} of memory", stats.snapshots, size(stats.logical_bytes))),
        ),
        ("Stored", Some(format!("{}, in {} packs", size(stats.stored_bytes), stats.packs))),
        ("Unused", Some(size(stats.unused_bytes))),
    ])
}

fn verdict(report: &Report) -> String {
    let describe = |problem: &Problem| {
        let names: Vec<&str> = problem.snapshots.iter().map(Name::as_str).collect();
        let users = if names.is_empty() { "no snapshot".to_owned() } else { names.join(", ") };
        format!("{}\n  used by: {users}\n", problem.message)
    };
    format!(
        "{}Snapshots: {}, packs: {}, read: {}, problems: {}",
        report.problems.iter().map(describe).collect::<String>(),
        report.snapshots,
        report.packs,
        size(report.read_bytes),
        report.problems.len(),
    )
}

use std::process::ExitCode;

use anyhow::Result;
use mvm_service::types::{StoreStats, VerifyStore};
use mvm_store::{Name, Problem, Report};
use mvm_wire::units::size;

use super::{success, verdict};
use crate::args::Store;
use crate::client::Client;
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Store) -> Result<ExitCode> {
    match command {
        Store::Stats => out.show(&client.get("/store").await?, stats).map(success),
        Store::Verify { deep } => {
            let report: Report =
                client.post_long("/store/verify", &VerifyStore { deep }, "Verifying").await?;
            if report.snapshots + report.images + report.packs == 0 {
                output::complain(
                    &"warning: the store holds nothing; check its URL, and that it is mounted",
                );
            }
            verdict(out.show(&report, findings), report.problems.is_empty())
        }
    }
}

fn stats(StoreStats { store, stats }: &StoreStats) -> String {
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
        ("Stored", Some(format!("{}, in {} packs", size(stats.stored_bytes), stats.packs))),
        ("Unused", Some(size(stats.unused_bytes))),
    ])
}

fn findings(report: &Report) -> String {
    let describe = |problem: &Problem| {
        let images = problem.images.iter().map(|name| format!("the image {name}"));
        let names: Vec<String> =
            problem.snapshots.iter().map(Name::to_string).chain(images).collect();
        let nobody = "no snapshot or image; if it is a working set's, `mvm snapshot record` makes that again";
        let users = if names.is_empty() { nobody.to_owned() } else { names.join(", ") };
        format!("{}\n  used by: {users}\n", problem.message)
    };
    format!(
        "{}Snapshots: {}, images: {}, packs: {}, read: {}, problems: {}",
        report.problems.iter().map(describe).collect::<String>(),
        report.snapshots,
        report.images,
        report.packs,
        size(report.read_bytes),
        report.problems.len(),
    )
}

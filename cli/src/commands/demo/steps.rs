//! The demo's steps: boot a VM, snapshot it, restore three clones, and check that each clone
//! carries on from the snapshot.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvm_api::{CreateSnapshot, Instance, Name, RestoreSnapshot, Restored, RunVm, SnapshotCreated};
use mvm_client::Client;
use mvm_wire::units::{size, time};
use regex::bytes::Regex;
use serde::Serialize;

use super::{INITRD, KERNEL};
use crate::commands::{console, millis, snapshot};
use crate::output::{self, Output};
use crate::progress::with_bar;

const MEMORY: u64 = 256 << 20;
/// The limit for a boot or an answer, long enough for the lab on a busy machine.
const STEP_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize)]
struct Summary {
    boot_ms: f64,
    snapshot: SnapshotCreated,
    clones: Vec<CloneSummary>,
}

#[derive(Serialize)]
struct CloneSummary {
    name: Name,
    restore_ms: f64,
    /// From the restore request until the guest's answer.
    first_reply_ms: f64,
    fetched_bytes: u64,
    reply: String,
}

pub async fn run(client: &Client, out: Output, files: &Path) -> Result<()> {
    let (parent, name): (Name, Name) = ("parent".parse()?, "demo".parse()?);
    out.commentary(
        "\n1. Boot a VM, with a process that keeps a secret and a list of words in its memory.",
    )?;
    let request = RunVm {
        instance: Instance { ready_timeout_ms: Some(millis(STEP_TIMEOUT)), ..named(&parent) },
        kernel: Some(files.join(KERNEL)),
        initrd: Some(files.join(INITRD)),
        cmdline: "quiet".to_owned(),
        memory_bytes: Some(MEMORY),
        ready_line: Some("^ready$".to_owned()),
        ..RunVm::default()
    };
    let began = Instant::now();
    client.run_vm(&request).await?;
    let boot_ms = millis_since(began);
    out.commentary(format!("   Ready in {}", time(boot_ms)))?;
    send_word(client, out, &parent, "hello").await?;
    let state = send_word(client, out, &parent, "world").await?;

    out.commentary("\n2. Snapshot the VM, and stop it.")?;
    let labels = Default::default();
    let request =
        CreateSnapshot { vm: parent, name: name.clone(), stop: true, force: false, labels };
    let snapshot = with_bar(client, "   Saving").create_snapshot(&request).await?;
    out.commentary(format!("   {}", snapshot::describe_created(&snapshot)))?;

    out.commentary(
        "\n3. Restore three clones lazily. Each carries on from there, and goes its own way.",
    )?;
    let mut clones = Vec::new();
    for (number, word) in (1..).zip(["red", "green", "blue"]) {
        let request = RestoreSnapshot {
            instance: named(&format!("clone-{number}").parse()?),
            ..Default::default()
        };
        let began = Instant::now();
        let mut restored = client.restore_snapshot(&name, &request).await?;
        let Restored { name, restore_ms, .. } = restored.pop().context("no VM was restored")?;
        let reply = send_word(client, out, &name, word).await?;
        let first_reply_ms = millis_since(began);
        ensure!(reply == format!("{state} {word}"), "{name} did not carry on from {state:?}");
        let fetched_bytes =
            client.get_vm(&name).await?.paging.map_or(0, |paging| paging.fetched_bytes);
        clones.push(CloneSummary { name, restore_ms, first_reply_ms, fetched_bytes, reply });
    }
    out.show(&Summary { boot_ms, snapshot, clones }, summarise)
}

/// Types a word at the guest, and returns its reply: its secret, and all the words so far.
async fn send_word(client: &Client, out: Output, vm: &Name, word: &str) -> Result<String> {
    let (input, pattern, mut output) = (format!("{word}\n"), Regex::new("^secret ")?, Vec::new());
    let keep = |bytes: &[u8]| Ok(std::io::Write::write_all(&mut output, bytes)?);
    console::send_and_expect(client, vm, input.as_bytes(), &pattern, STEP_TIMEOUT, keep).await?;
    let reply = String::from_utf8_lossy(&output).lines().last().unwrap_or_default().to_owned();
    out.commentary(format!("   {vm:7} is told {word:5}  and says: {reply}"))?;
    Ok(reply)
}

fn summarise(Summary { boot_ms, snapshot, clones }: &Summary) -> String {
    let row = |clone: &CloneSummary| {
        let share = 100.0 * clone.fetched_bytes as f64 / snapshot.stored_bytes as f64;
        let fetched = format!("{} ({share:.1}%)", size(clone.fetched_bytes));
        [clone.name.to_string(), time(clone.restore_ms), time(clone.first_reply_ms), fetched]
    };
    format!(
        "\n{}\n\nThe boot took {}. The store holds {} for {} of memory.\n\
         Clones share the pages that any of them has fetched.",
        output::table_with_header(
            ["VM", "RESTORE", "FIRST REPLY", "FETCHED"],
            clones.iter().map(row)
        ),
        time(*boot_ms),
        size(snapshot.stored_bytes),
        size(snapshot.memory_bytes),
    )
}

fn named(name: &Name) -> Instance {
    Instance { name: Some(name.clone()), ..Instance::default() }
}

fn millis_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

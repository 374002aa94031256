//! `mvm stats` and `mvm events`, which print until they are interrupted.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use mvm_api::{HostEvent, VmStats};
use mvm_client::{Client, JsonLines};
use mvm_wire::units::size;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::args::{Events, Stats};
use crate::output::{self, Output};

/// Moves a terminal's cursor to the top, and clears the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub async fn stats(client: &Client, out: Output, Stats { no_stream, vms }: Stats) -> Result<()> {
    let readings = client.read_stats(&vms, !no_stream).await?;
    let redraws = !no_stream && io::stdout().is_terminal();
    let text = |vms: &Vec<VmStats>| {
        let header =
            ["NAME", "CPU", "MEMORY / SIZE", "SHARED", "NET IN / OUT", "DISK READ / WRITTEN"];
        let table = output::table_with_header(header, vms.iter().map(stats_row));
        if redraws { format!("{CLEAR_SCREEN}{table}") } else { table }
    };
    print_each(out, readings, text).await
}

fn stats_row(vm: &VmStats) -> [String; 6] {
    let pair = |first, second| format!("{} / {}", size(first), size(second));
    [
        vm.name.to_string(),
        format!("{:.1}%", vm.cpu_percent),
        pair(vm.memory_used_bytes, vm.memory_bytes),
        size(vm.memory_shared_bytes),
        vm.io.map_or("-".to_owned(), |io| pair(io.net_received_bytes, io.net_sent_bytes)),
        vm.io.map_or("-".to_owned(), |io| pair(io.disk_read_bytes, io.disk_written_bytes)),
    ]
}

pub async fn events(client: &Client, out: Output, Events { times, filters }: Events) -> Result<()> {
    print_each(out, client.read_events(times.into(), &filters).await?, describe_event).await
}

fn describe_event(event: &HostEvent) -> String {
    let HostEvent { time, subject, action, name, labels, attributes } = event;
    let mut line = format!("{time} {subject} {action}");
    line.extend(name.iter().map(|name| format!(" {name}")));
    let details = attributes.iter().chain(&labels.0).map(|(key, value)| format!("{key}={value}"));
    line.extend(details.reduce(|list, one| list + ", " + &one).map(|list| format!(" ({list})")));
    // A table escapes the control characters that a label may hold.
    output::table([[line]])
}

/// Prints each value of a stream as text, or with `--json` as one line.
async fn print_each<T: Serialize + DeserializeOwned>(
    out: Output,
    mut values: JsonLines<T>,
    text: impl Fn(&T) -> String,
) -> Result<()> {
    let explain = |error| match error {
        mvm_client::Error::ConnectionLost => anyhow!("the daemon has ended, or cannot be reached"),
        other => other.into(),
    };
    while let Some(batch) = values.next_batch().await.map_err(explain)? {
        for value in &batch {
            let line = if out.json { serde_json::to_string(value)? } else { text(value) };
            output::write_stdout(format!("{line}\n").as_bytes())?;
        }
    }
    Ok(())
}

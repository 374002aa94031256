//! Maps each method and path of Firecracker's API to an operation on the [`Instance`].

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::VERSION;
use crate::instance::Instance;
use crate::resources::MachineSettings;

/// The body of `PUT /actions`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Action {
    action_type: ActionType,
}

#[derive(Deserialize)]
enum ActionType {
    InstanceStart,
    FlushMetrics,
    SendCtrlAltDel,
}

/// The body of `PATCH /vm`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Vm {
    state: State,
}

#[derive(Deserialize, PartialEq)]
enum State {
    Paused,
    Resumed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonUpdate {
    amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatsUpdate {
    stats_polling_interval_s: u32,
}

/// Carries out one request, and returns the body of its answer, if that has one.
pub fn dispatch(vm: &mut Instance, method: &str, path: &str, body: &[u8]) -> Result<Option<Value>> {
    let segments: Vec<&str> = path.split('/').filter(|it| !it.is_empty()).collect();
    if let [kind @ ("drives" | "network-interfaces"), id] = segments[..]
        && method != "GET"
    {
        let field = if kind == "drives" { "drive_id" } else { "iface_id" };
        ensure!(
            parse::<Value>(body)?[field] == id,
            "the {field} in the body is not the one in the path"
        );
    }
    match (method, &segments[..]) {
        (_, [feature @ ("pmem" | "hotplug" | "serial"), ..]) => {
            bail!("mvm does not support /{feature}")
        }
        (_, ["balloon", "hinting", ..]) => bail!("mvm does not support /balloon/hinting"),
        ("GET", route) => return get(vm, route)?.map(Some).with_context(|| unknown(method, path)),
        ("PUT", ["logger"]) => vm.log.configure(parse(body)?),
        ("PUT", ["metrics"]) => vm.metrics.configure(parse(body)?),
        ("PUT", ["machine-config"]) => vm.resources()?.set_machine(parse(body)?),
        ("PUT", ["boot-source"]) => vm.resources()?.set_boot_source(parse(body)?),
        ("PUT", ["drives", _]) => vm.resources()?.set_drive(parse(body)?),
        ("PUT", ["network-interfaces", _]) => vm.resources()?.set_interface(parse(body)?),
        ("PUT", ["vsock"]) => vm.resources()?.set_vsock(parse(body)?),
        ("PUT", ["balloon"]) => vm.resources()?.set_balloon(parse(body)?),
        ("PUT", ["entropy"]) => {
            vm.resources()?.entropy = Some(parse(body)?);
            Ok(())
        }
        ("PUT", ["cpu-config"]) => vm.resources()?.set_cpu_config(parse(body)?),
        ("PUT", ["mmds", "config"]) => vm.resources()?.set_mmds_config(parse(body)?),
        ("PUT", ["mmds"]) => vm.set_metadata(vm.metadata().replaced(parse(body)?)?),
        ("PATCH", ["mmds"]) => vm.set_metadata(vm.metadata().patched(parse(body)?)?),
        ("PUT", ["actions"]) => match parse::<Action>(body)?.action_type {
            ActionType::InstanceStart => vm.boot(),
            ActionType::FlushMetrics => vm.flush_metrics(),
            ActionType::SendCtrlAltDel => vm.press_ctrl_alt_del(),
        },
        ("PUT", ["snapshot", "create"]) => vm.save(parse(body)?),
        ("PUT", ["snapshot", "load"]) => vm.load(parse(body)?),
        ("PATCH", ["machine-config"]) => {
            let merged = merge(&vm.configuration().machine_config, parse(body)?)?;
            vm.resources()?.set_machine(merged)
        }
        ("PATCH", ["vm"]) => vm.set_paused(parse::<Vm>(body)?.state == State::Paused),
        ("PATCH", ["drives", _]) => vm.update_drive(parse(body)?),
        ("PATCH", ["network-interfaces", _]) => vm.update_interface(parse(body)?),
        ("PATCH", ["balloon"]) => vm.update_balloon(parse::<BalloonUpdate>(body)?.amount_mib),
        ("PATCH", ["balloon", "statistics"]) => {
            vm.set_stats_interval(parse::<StatsUpdate>(body)?.stats_polling_interval_s)
        }
        _ => bail!(unknown(method, path)),
    }
    .map(|()| None)
}

/// Answers a `GET`. Returns `None` if there is no such route.
fn get(vm: &Instance, route: &[&str]) -> Result<Option<Value>> {
    let resources = vm.configuration();
    Ok(Some(match route {
        [] => json!({"id": vm.id, "state": vm.state()?, "vmm_version": VERSION, "app_name": "mvm"}),
        ["version"] => json!({"firecracker_version": VERSION}),
        ["machine-config"] => json!(resources.machine_config),
        ["balloon"] => json!(resources.balloon.context("the VM has no balloon")?),
        ["balloon", "statistics"] => vm.balloon_statistics()?,
        ["mmds"] => vm.metadata().value(),
        ["vm", "config"] => json!(resources),
        _ => return Ok(None),
    }))
}

fn unknown(method: &str, path: &str) -> String {
    format!("there is no request {method} {path}")
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("cannot use the body")
}

/// Applies the body of `PATCH /machine-config` to the current settings.
fn merge(
    old: &MachineSettings,
    changes: serde_json::Map<String, Value>,
) -> Result<MachineSettings> {
    let mut merged = json!(old);
    for (name, value) in changes {
        // A null changes nothing, but its name is still checked.
        if !value.is_null() || merged.get(&name).is_none() {
            merged[name] = value;
        }
    }
    serde_json::from_value(merged).context("cannot use the body")
}

//! The control calls for sandboxes.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::{Request, StatusCode};
use axum::response::Response;
use mvm_client::api::{parse_timestamp, precise_timestamp};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::extract::{JsonBody, OwnSandbox, Query, timeout};
use super::pages::Page;
use super::{Shared, views};
use crate::error::{Error, Result};
use crate::ids::Owner;
use crate::network::{self, Egress};
use crate::sandboxes::{self, Keep, Mount, NewSandbox, Record};
use crate::templates::split_tag;

const MAX_METADATA: usize = 64 << 10;
const MAX_FORKS: u32 = 100;
const MAX_METRICS: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: AutoResume,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Map<String, Value>,
    metadata: BTreeMap<String, String>,
    env_vars: BTreeMap<String, String>,
    volume_mounts: Vec<VolumeMount>,
    /// Every sandbox is secure, and the SDK starts a template's MCP gateway by itself.
    #[serde(rename = "secure")]
    _secure: IgnoredAny,
    #[serde(rename = "mcp")]
    _mcp: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VolumeMount {
    name: String,
    path: String,
}

fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::Files } else { Keep::Memory }
}

pub(super) async fn create(
    State(gateway): Shared,
    owner: Owner,
    headers: HeaderMap,
    JsonBody(request): JsonBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let Create {
        metadata, env_vars: env, auto_resume: AutoResume { enabled: auto_resume }, ..
    } = request;
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA {
        return Err(Error::invalid(format!(
            "a sandbox's metadata has at most {} KiB",
            MAX_METADATA >> 10
        )));
    } else if env
        .iter()
        .any(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        return Err(Error::invalid(
            "a variable's name is not empty and has no '=', and no variable has a NUL",
        ));
    }
    let (ingress, mut egress) = network::parse(request.network)?;
    egress.allow_internet_access = request.allow_internet_access;
    let template = gateway.catalog.find(&owner, &request.template)?;
    let mut mounts = Vec::new();
    for VolumeMount { name, path } in request.volume_mounts {
        mounts.push((gateway.volumes.get(&owner, &name)?, path));
    }
    // Two creations must take their volumes in the same order.
    mounts.sort_by(|one, other| one.0.record.id.cmp(&other.0.record.id));
    if mounts.windows(2).any(|pair| pair[0].0.record.id == pair[1].0.record.id) {
        return Err(Error::unsupported("one volume at two paths"));
    }
    let (mut volumes, mut _released) = (Vec::new(), Vec::new());
    for (volume, path) in mounts {
        _released.push(gateway.volumes.release(&volume, &gateway.sandboxes).await?);
        volumes.push(Mount {
            id: volume.record.id.clone(),
            name: volume.record.name.clone(),
            path,
        });
    }
    let (timeout, pause_on_timeout) =
        (timeout(request.timeout)?, request.auto_pause.then(|| keep(request.auto_pause_memory)));
    let new = NewSandbox {
        template,
        timeout,
        pause_on_timeout,
        auto_resume,
        metadata,
        env,
        network: (ingress, egress),
        volumes,
        idempotency_key: headers.get("idempotency-key").map(|key| key.as_bytes().to_vec()),
    };
    let sandbox = gateway.sandboxes.create(&owner, new).await?;
    Ok((StatusCode::CREATED, Json(views::access(&sandbox.record(), &gateway.addresses))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    metadata: Option<String>,
    /// The states, joined by commas.
    state: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
}

pub(super) async fn list(
    State(gateway): Shared,
    owner: Owner,
    Query(filter): Query<Filter>,
    Query(page): Query<Page>,
) -> Result<Response> {
    // The SDKs encode each key and value, and then encode them again as a form.
    let pairs = form_urlencoded::parse(filter.metadata.as_deref().unwrap_or_default().as_bytes());
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = Vec::from_iter(pairs.map(|(key, value)| (decode(&key), decode(&value))));
    let after = filter.started_after.map(|time| {
        parse_timestamp(&time).ok_or_else(|| Error::invalid("startedAfter is no time"))
    });
    let (after, template) =
        (after.transpose()?, filter.template.map(|reference| split_tag(&reference).0));
    let is_wanted = |it: &Record| {
        it.owner == owner
            && pairs.iter().all(|(key, value)| it.metadata.get(key) == Some(value))
            && filter
                .state
                .as_ref()
                .is_none_or(|states| states.split(',').any(|state| state == views::state(it)))
            && after.is_none_or(|after| it.started >= after)
            && template.as_ref().is_none_or(|name| {
                it.template_id == *name || it.template_name.as_ref() == Some(name)
            })
    };
    let key = |it: &Record| format!("{}{}", precise_timestamp(it.started), it.id);
    let found = gateway
        .sandboxes
        .select(is_wanted)
        .into_iter()
        .map(|sandbox| (key(&sandbox.clone().record()), sandbox));
    page.reply(found.collect(), |sandbox| views::summary(&sandbox.record()))
}

pub(super) async fn inspect(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
) -> Json<Value> {
    Json(views::details(&sandbox.record(), &gateway.addresses))
}

pub(super) async fn kill(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
) -> Result<StatusCode> {
    gateway.sandboxes.kill(&sandbox).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
}

pub(super) async fn connect(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(request): JsonBody<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    if keep(request.memory) == Keep::Files
        && sandbox.record().state == sandboxes::State::Paused(Keep::Memory)
    {
        return Err(Error::unsupported("resuming without the memory that a pause has kept"));
    }
    let was_paused = gateway.sandboxes.connect(&sandbox, timeout(request.timeout)?).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(views::access(&sandbox.record(), &gateway.addresses))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pause {
    memory: Option<bool>,
}

pub(super) async fn pause(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(request): JsonBody<Pause>,
) -> Result<StatusCode> {
    match gateway.sandboxes.pause(&sandbox, keep(request.memory)).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::new(StatusCode::CONFLICT, "the sandbox is paused already")),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    timeout: Option<u64>,
    count: Option<u32>,
}

pub(super) async fn fork(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(request): JsonBody<Fork>,
) -> Result<(StatusCode, Json<Value>)> {
    let count = Some(request.count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
    let count =
        count.ok_or_else(|| Error::invalid(format!("a fork makes 1 to {MAX_FORKS} sandboxes")))?;
    let children = gateway.sandboxes.fork(&sandbox, count, timeout(request.timeout)?).await?;
    let results = children
        .iter()
        .map(|child| json!({"sandbox": views::access(&child.record(), &gateway.addresses)}));
    Ok((StatusCode::CREATED, Json(results.collect())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SetTimeout {
    timeout: u64,
}

pub(super) async fn set_timeout(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(request): JsonBody<SetTimeout>,
) -> Result<StatusCode> {
    gateway
        .sandboxes
        .set_timeout(&sandbox, timeout(Some(request.timeout))?)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn set_network(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(egress): JsonBody<Egress>,
) -> Result<StatusCode> {
    gateway.sandboxes.set_egress(&sandbox, egress).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct Interval {
    start: Option<u64>,
    end: Option<u64>,
}

/// The guest keeps its own samples, so a paused sandbox has none to give.
pub(super) async fn metrics(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    Query(interval): Query<Interval>,
) -> Result<Json<Vec<Value>>> {
    let Record { state, started, .. } = *sandbox.record();
    if state != sandboxes::State::Running {
        return Ok(Json(Vec::new()));
    }
    let request = Request::get("/metrics/history").body(Body::empty()).map_err(Error::internal)?;
    let response = gateway.sandboxes.send(&sandbox, mvm_envd::PORT, request).await?;
    let json = axum::body::to_bytes(Body::new(response.into_body()), MAX_METRICS)
        .await
        .map_err(Error::internal)?;
    let mut samples: Vec<Value> = serde_json::from_slice(&json).map_err(Error::internal)?;
    // A clone has the samples of its template too.
    let first = started
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
        .max(interval.start.unwrap_or(0));
    let wanted = first..=interval.end.unwrap_or(u64::MAX);
    samples.retain(|sample| {
        sample["timestampUnix"].as_u64().is_some_and(|time| wanted.contains(&time))
    });
    Ok(Json(samples))
}

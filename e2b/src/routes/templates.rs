//! The calls for templates, their builds and their tags.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode, Uri};
use mvm_client::api::precise_timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Shared;
use super::extract::{JsonBody, Query};
use crate::error::{Error, Result};
use crate::ids::Owner;
use crate::templates::{BuildRequest, DEFAULT_TAG, Template, split_tag};
use crate::vms::Size;

const MAX_CPUS: u32 = 8;
const MEMORY_MIB: std::ops::RangeInclusive<u64> = 128..=8192;
const MAX_LOG_LINES: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct NewBuild {
    name: String,
    #[serde(default)]
    tags: Vec<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
}

pub(super) async fn request_build(
    State(gateway): Shared,
    owner: Owner,
    JsonBody(request): JsonBody<NewBuild>,
) -> Result<(StatusCode, Json<Value>)> {
    let (cpus, memory_mib) = (request.cpu_count.unwrap_or(2), request.memory_mib.unwrap_or(1024));
    if !(1..=MAX_CPUS).contains(&cpus) || !MEMORY_MIB.contains(&memory_mib) {
        let (least, most) = MEMORY_MIB.into_inner();
        return Err(Error::invalid(format!(
            "a template has 1 to {MAX_CPUS} CPUs, and {least} to {most} MiB"
        )));
    }
    let (name, tag) = split_tag(&request.name);
    let mut tags = Vec::from_iter(tag.map(String::from).into_iter().chain(request.tags));
    tags.extend(tags.is_empty().then(|| DEFAULT_TAG.to_owned()));
    let template = Template::new(&owner, Some(name.clone()))?;
    let id = gateway.builds.request(
        template.clone(),
        tags.clone(),
        Size { cpus, memory_bytes: memory_mib << 20 },
    )?;
    let reply = json!({"templateID": template.id, "buildID": id, "public": false, "aliases": [name], "names": [name], "tags": tags});
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

pub(super) async fn start_build(
    State(gateway): Shared,
    owner: Owner,
    Path((_, id)): Path<(String, String)>,
    JsonBody(request): JsonBody<BuildRequest>,
) -> Result<StatusCode> {
    gateway.builds.clone().start(&owner, &id, request).map(|()| StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LogRange {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
}

pub(super) async fn build_status(
    State(gateway): Shared,
    owner: Owner,
    Path((_, id)): Path<(String, String)>,
    Query(range): Query<LogRange>,
) -> Result<Json<Value>> {
    let limit = range.limit.unwrap_or(MAX_LOG_LINES).min(MAX_LOG_LINES);
    gateway.builds.describe(&owner, &id, range.logs_offset, limit).map(Json)
}

/// The SDK sends no key with the upload itself, so its URL holds a ticket.
pub(super) async fn offer_upload(
    State(gateway): Shared,
    owner: Owner,
    Path((_, hash)): Path<(String, String)>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    let host = uri.authority().map(|it| it.as_str()).or_else(|| headers.get(HOST)?.to_str().ok());
    let host = host.ok_or_else(|| Error::invalid("the request names no host"))?;
    let (is_present, ticket) = gateway.uploads.offer(&owner, &hash)?;
    let url = format!("{}://{host}/uploads/{}", gateway.addresses.scheme, ticket.0);
    Ok((StatusCode::CREATED, Json(json!({"present": is_present, "url": url}))))
}

pub(super) async fn upload(
    State(gateway): Shared,
    Path(ticket): Path<String>,
    body: Body,
) -> Result<()> {
    gateway.uploads.receive(&ticket, body).await
}

pub(super) async fn find(
    State(gateway): Shared,
    owner: Owner,
    Path(reference): Path<String>,
) -> Result<Json<Value>> {
    let id = match split_tag(&reference) {
        (name, None) if !gateway.catalog.is_shared(&name) => {
            gateway.catalog.get(&owner, &name)?.id.to_string()
        }
        _ => gateway.catalog.find(&owner, &reference)?.id,
    };
    Ok(Json(json!({"templateID": id, "public": gateway.catalog.is_shared(&id)})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub(super) async fn tag(
    State(gateway): Shared,
    owner: Owner,
    JsonBody(Tags { target, tags }): JsonBody<Tags>,
) -> Result<(StatusCode, Json<Value>)> {
    let id = gateway.catalog.tag(&owner, &target, &tags).await?;
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": id}))))
}

pub(super) async fn untag(
    State(gateway): Shared,
    owner: Owner,
    JsonBody(Tags { target, tags }): JsonBody<Tags>,
) -> Result<StatusCode> {
    gateway
        .catalog
        .untag(&owner, &split_tag(&target).0, Some(&tags))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn tags(
    State(gateway): Shared,
    owner: Owner,
    Path(reference): Path<String>,
) -> Result<Json<Value>> {
    let tags = gateway.catalog.get(&owner, &split_tag(&reference).0)?.tags.into_iter();
    Ok(Json(tags.map(|(tag, (it, time))| json!({"tag": tag, "buildID": it.build_id, "createdAt": precise_timestamp(time)})).collect()))
}

/// Removes a whole template, or with a tag only that.
pub(super) async fn remove(
    State(gateway): Shared,
    owner: Owner,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    let (name, tag) = split_tag(&reference);
    let tags = tag.map(|tag| [tag.to_owned()]);
    gateway
        .catalog
        .untag(&owner, &name, tags.as_ref().map(|it| &it[..]))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

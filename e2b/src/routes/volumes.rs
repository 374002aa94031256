//! The calls for volumes and their content.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Shared;
use super::extract::JsonBody;
use super::proxy::to_client;
use crate::error::{Error, Result};
use crate::ids::Owner;
use crate::volumes::{Record, Volume};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Create {
    name: String,
}

fn with_token(Volume { record, .. }: &Volume) -> Json<Value> {
    Json(json!({"volumeID": record.id, "name": record.name, "token": record.token}))
}

pub(super) async fn create(
    State(gateway): Shared,
    owner: Owner,
    JsonBody(request): JsonBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    Ok((StatusCode::CREATED, with_token(&*gateway.volumes.create(&owner, request.name).await?)))
}

pub(super) async fn list(State(gateway): Shared, owner: Owner) -> Json<Value> {
    let describe = |Record { id, name, .. }: &Record| json!({"volumeID": id, "name": name});
    Json(gateway.volumes.list(&owner).iter().map(|volume| describe(&volume.record)).collect())
}

pub(super) async fn inspect(
    State(gateway): Shared,
    owner: Owner,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    Ok(with_token(&*gateway.volumes.get(&owner, &id)?))
}

pub(super) async fn remove(
    State(gateway): Shared,
    owner: Owner,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway
        .volumes
        .remove(&*gateway.volumes.get(&owner, &id)?, &gateway.sandboxes)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn content(
    State(gateway): Shared,
    Path((id, kind)): Path<(String, String)>,
    request: Request,
) -> Result<Response> {
    let token =
        request.headers().get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    let volume = gateway
        .volumes
        .by_id(&id)
        .filter(|volume| token.is_some_and(|token| volume.record.token.is(token)));
    let volume =
        volume.ok_or_else(|| Error::unauthorized("the volume's token is missing or wrong"))?;
    let kind = ["path", "dir", "file"]
        .into_iter()
        .find(|&known| known == kind)
        .ok_or_else(|| Error::not_found("such route"))?;
    let uri = format!("/volume/{kind}?{}", request.uri().query().unwrap_or_default());
    let mut inner = Request::builder().method(request.method()).uri(uri);
    for name in [CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE] {
        inner = request
            .headers()
            .get_all(&name)
            .iter()
            .fold(inner, |inner, value| inner.header(&name, value));
    }
    let inner = inner.body(request.into_body()).map_err(Error::invalid)?;
    gateway
        .volumes
        .send(&volume, &gateway.sandboxes, inner)
        .await
        .map(|response| to_client(response, false))
}

//! The calls for snapshots of sandboxes. A snapshot is a template, and is removed as one.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use mvm_client::api::precise_timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Shared;
use super::extract::{JsonBody, OwnSandbox, Query};
use super::pages::Page;
use crate::error::{Error, Result};
use crate::ids::Owner;
use crate::templates::{DEFAULT_TAG, Template, split_tag};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Create {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

fn describe(template: &Template, tag: &str) -> Value {
    let name = template.name.as_ref().map(|name| format!("{name}:{tag}"));
    json!({"snapshotID": name.clone().unwrap_or(format!("{}:{tag}", template.id)), "names": Vec::from_iter(name)})
}

pub(super) async fn create(
    State(gateway): Shared,
    OwnSandbox(sandbox): OwnSandbox,
    JsonBody(request): JsonBody<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    if request.memory == Some(false) {
        return Err(Error::unsupported("a snapshot without memory"));
    }
    let (name, tag) = request.name.as_deref().map(split_tag).unzip();
    let template = Template::new(&sandbox.record().owner, name)?;
    let tags = [tag.flatten().unwrap_or(DEFAULT_TAG).to_owned()];
    let save = |name| gateway.sandboxes.snapshot(&sandbox, name);
    gateway.catalog.add(template.clone(), &tags, save).await?;
    Ok((StatusCode::CREATED, Json(describe(&template, &tags[0]))))
}

pub(super) async fn list(
    State(gateway): Shared,
    owner: Owner,
    Query(filter): Query<Filter>,
    Query(page): Query<Page>,
) -> Result<Response> {
    let (mut found, named) = (Vec::new(), filter.name.as_deref().map(split_tag));
    for template in gateway.catalog.list(&owner) {
        for (tag, (version, time)) in &template.tags {
            let is_named = named.as_ref().is_none_or(|(name, only)| {
                template.is_called(name) && only.is_none_or(|it| it == tag)
            });
            let sandbox = version.sandbox.as_ref();
            if is_named
                && sandbox
                    .is_some_and(|own| filter.sandbox.as_ref().is_none_or(|it| it == own.as_str()))
            {
                found.push((
                    format!("{}{}:{tag}", precise_timestamp(*time), template.id),
                    describe(&template, tag),
                ));
            }
        }
    }
    page.reply(found, Value::clone)
}

//! Extractors for the query parameters of the routes that filter and follow.

use std::time::SystemTime;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use mvm_api::{Name, ReadLogs, TimeRange, parse_timestamp};

use super::openapi::{Operation, Part};
use crate::error::{Error, Result};

/// All values of one parameter, in order.
fn all(parts: &Parts, name: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
    pairs.filter(|(own, _)| own == name).map(|(_, value)| value.into_owned()).collect()
}

/// The value of a parameter that may be given once. `form` describes what `parse` accepts.
fn one<T>(
    parts: &Parts,
    (name, form): (&str, &str),
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let refusal = || Error::Invalid(format!("give {name} once, as {form}"));
    match &all(parts, name)[..] {
        [] => Ok(None),
        [value] => parse(value).map(Some).ok_or_else(refusal),
        _ => Err(refusal()),
    }
}

fn time(parts: &Parts, name: &str) -> Result<Option<SystemTime>> {
    one(parts, (name, "a time like 2026-01-31T12:00:00Z"), parse_timestamp)
}

fn follow(parts: &Parts) -> Result<bool> {
    Ok(one(parts, ("follow", "true or false"), |text| text.parse().ok())?.unwrap_or(false))
}

/// Each `filter`, as `KEY=VALUE`.
pub(super) struct Filters(pub Vec<String>);

impl<S: Sync> FromRequestParts<S> for Filters {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(all(parts, "filter")))
    }
}

impl Part for Filters {
    const QUERY: &[&str] = &["filter"];

    fn describe(operation: &mut Operation) {
        operation.query::<Vec<String>>("filter", "Only what matches `KEY=VALUE`; may be repeated");
    }
}

/// `since` and `until`.
pub(super) struct Times(pub TimeRange);

impl<S: Sync> FromRequestParts<S> for Times {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(TimeRange { since: time(parts, "since")?, until: time(parts, "until")? }))
    }
}

impl Part for Times {
    const QUERY: &[&str] = &["since", "until"];

    fn describe(operation: &mut Operation) {
        operation.query::<String>("since", "Leave out what is older than this time, in RFC 3339");
        operation.query::<String>("until", "End at this time, in RFC 3339");
    }
}

/// Which lines of a log to read.
pub(super) struct LogSelection(pub ReadLogs);

impl<S: Sync> FromRequestParts<S> for LogSelection {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Times(times) = Times::from_request_parts(parts, state).await?;
        let tail = one(parts, ("tail", "a number of lines"), |text| text.parse().ok())?;
        Ok(Self(ReadLogs { tail, times, follow: follow(parts)? }))
    }
}

impl Part for LogSelection {
    const QUERY: &[&str] = &["tail", "since", "until", "follow"];

    fn describe(operation: &mut Operation) {
        operation.query::<u64>("tail", "Begin with so many of the last lines");
        Times::describe(operation);
        operation.query::<bool>("follow", "Go on until the VM's process ends");
    }
}

/// Which VMs to measure, and whether to go on.
pub(super) struct StatsSelection {
    /// All VMs, if it is empty.
    pub vms: Vec<Name>,
    pub follow: bool,
}

impl<S: Sync> FromRequestParts<S> for StatsSelection {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let vms = all(parts, "vm").into_iter().map(Name::try_from).collect::<Result<_, _>>()?;
        Ok(Self { vms, follow: follow(parts)? })
    }
}

impl Part for StatsSelection {
    const QUERY: &[&str] = &["vm", "follow"];

    fn describe(operation: &mut Operation) {
        operation.query::<Vec<Name>>("vm", "Only this VM; may be repeated");
        operation.query::<bool>("follow", "Send another reading each second");
    }
}

//! A request's body, which is read only up to a limit.

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use mvm_runtime::MAX_CONSOLE_INPUT;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::openapi::{JSON, Operation, Part};
use crate::error::{Error, Result};

const MAX_JSON: usize = 1 << 20;
/// How many fields are tried in the search for the one that an error is about. No request has as many.
const MAX_FIELDS: usize = 64;

/// A body that is parsed as a JSON object, whatever its content type. An empty body is `{}`.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let parsed = parse(&read(request, "a request's body", MAX_JSON).await?);
        parsed.map(Self).map_err(|cause| Error::Invalid(format!("bad request body: {cause}")))
    }
}

impl<T: DeserializeOwned + JsonSchema> Part for Body<T> {
    const READS_BODY: bool = true;

    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<T>();
        operation.request(JSON, schema, parse::<T>(b"").is_err());
    }
}

/// A body whose bytes are typed at a VM's console.
pub(super) struct ConsoleInput(pub Bytes);

impl<S: Sync> FromRequest<S> for ConsoleInput {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        read(request, "console input", MAX_CONSOLE_INPUT).await.map(Self)
    }
}

impl Part for ConsoleInput {
    const READS_BODY: bool = true;

    fn describe(operation: &mut Operation) {
        operation.request("application/octet-stream", json!({}), false);
    }
}

/// Reads the body of a request whose route takes none, and returns the request without it. `{}`
/// and `null` are accepted: they ask for nothing, and JSON clients send them for want of a body.
pub(super) async fn expect_empty(request: Request) -> Result<Request> {
    let (head, body) = request.into_parts();
    let bytes = read(Request::new(body), "a request's body", MAX_JSON).await?;
    let request = Request::from_parts(head, axum::body::Body::empty());
    let problem = match parse::<Map<String, Value>>(&bytes).map(|it| it.into_iter().next()) {
        Ok(None) => return Ok(request),
        Err(_) if bytes.trim_ascii() == b"null" => return Ok(request),
        Ok(Some((name, _))) => format!("unknown field `{name}`"),
        Err(cause) => cause,
    };
    Err(Error::Invalid(format!("bad request body: {problem}; this route takes no body")))
}

/// Reads a whole body. One that announces too much is refused before any of it is read.
async fn read(request: Request, what: &'static str, limit: usize) -> Result<Bytes> {
    if request.body().size_hint().lower() > limit as u64 {
        return Err(Error::TooLarge { what, limit });
    }
    match Limited::new(request.into_body(), limit).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Error::TooLarge { what, limit }),
        Err(error) => Err(Error::Invalid(format!("cannot read the request's body: {error}"))),
    }
}

/// Parses a JSON object. An error names the field that it is about.
fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let fields: Map<String, Value> =
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes })
            .map_err(|cause| format!("it is no JSON object: {cause}"))?;
    let error = match serde_path_to_error::deserialize(&fields) {
        Ok(request) => return Ok(request),
        Err(error) => error,
    };
    let cause = error.inner().to_string();
    if error.path().iter().len() > 0 {
        return Err(format!("{}: {cause}", error.path()));
    }
    // Serde loses the path in a flattened struct. The culprit is the field without which the error
    // is another, and not merely that it is missing.
    let is_culprit = |name: &&String| {
        let mut rest = fields.clone();
        rest.remove(*name);
        let other = T::deserialize(&rest).err().map(|error| error.to_string());
        other.is_none_or(|other| other != cause && other != format!("missing field `{name}`"))
    };
    let culprit = fields.keys().take(MAX_FIELDS).find(is_culprit);
    Err(culprit.map_or(cause.clone(), |name| format!("{name}: {cause}")))
}

#[cfg(test)]
mod tests {
    use mvm_api::{RecordSnapshot, RunVm};

    use super::*;

    #[test]
    fn an_error_names_its_field() {
        for (body, start) in [
            (r#"{"cpus": "two"}"#, "cpus: invalid type"),
            (r#"{"disks": [{"image": "a/b"}]}"#, "disks[0].image: a name cannot"),
            (r#"{"cpus": 2, "name": "a", "ttl_ms": -1}"#, "ttl_ms: invalid value"),
            (r#"{"cpus": 2, "colour": 1}"#, "colour: unknown field"),
            ("[]", "it is no JSON object"),
        ] {
            let problem = parse::<RunVm>(body.as_bytes()).unwrap_err();
            assert!(problem.starts_with(start), "{problem}");
        }
        let problem = |body: &str| parse::<RecordSnapshot>(body.as_bytes()).unwrap_err();
        assert_eq!(problem(r#"{"ttl_ms": 1}"#), "missing field `request`");
        assert!(problem(r#"{"request": {"command": []}, "ttl_ms": ""}"#).starts_with("ttl_ms: "));
    }

    #[test]
    fn a_byte_order_mark_changes_nothing() {
        assert_eq!(parse::<RunVm>("\u{feff}{\"cpus\": 2}\r\n".as_bytes()).unwrap().cpus, Some(2));
    }
}

//! Refuses the parts of a request that its route would not read.
//!
//! Otherwise a caller who puts `dry_run` in the query instead of the body would get a real run.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use super::body;
use crate::error::{Error, Result};

/// What a route reads besides its path and headers. It comes from the handler's argument types.
pub(super) struct Inputs {
    /// The names of its query parameters.
    pub query: Vec<&'static str>,
    /// If true, an extractor reads the body, and refuses unknown fields itself.
    pub has_body: bool,
}

/// The middleware that runs before every route's extractors.
pub(super) async fn check(
    State(inputs): State<Arc<Inputs>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    inputs.check_query(request.uri().query().unwrap_or_default())?;
    let request = if inputs.has_body { request } else { body::expect_empty(request).await? };
    Ok(next.run(request).await)
}

impl Inputs {
    fn check_query(&self, query: &str) -> Result<()> {
        let mut names = form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name);
        let Some(unknown) = names.find(|name| !self.query.contains(&name.as_ref())) else {
            return Ok(());
        };
        let expected = match &self.query[..] {
            [] if self.has_body => "takes its options in the body".to_owned(),
            [] => "takes none".to_owned(),
            names => format!("takes only {}", names.join(" and ")),
        };
        Err(Error::Invalid(format!("unknown query parameter {unknown:?}; this route {expected}")))
    }
}

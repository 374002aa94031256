//! Who may call the API over TCP.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use mvm_http::Tokens;

use super::HEALTH;
use crate::error::{Error, Result};

/// The middleware that refuses a call without a valid token.
pub(super) async fn check(
    State(tokens): State<Arc<Tokens>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let admit = |header: &HeaderValue| {
        let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
        tokens.admit(token).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
    };
    if request.uri().path() != HEALTH {
        request.headers().get(AUTHORIZATION).and_then(admit).ok_or(Error::Unauthorized)?;
    }
    Ok(next.run(request).await)
}

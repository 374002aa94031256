//! Who a request is for: its token, its user, and so what its relative paths mean.

use std::path::{Component, Path, PathBuf};

use axum::extract::{FromRequestParts, Query, Request};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::error::{Code, Error, Result};
use crate::users::User;
use crate::{DEFAULT_USER, Settings, TOKEN_HEADER};

/// The middleware that refuses a request without the token, and leaves the settings for `Caller`.
pub(crate) async fn check_token(mut request: Request, next: Next) -> Result<Response> {
    let settings = Settings::read();
    let hash = request.headers().get(TOKEN_HEADER).map(|token| Settings::hash(token.as_bytes()));
    if hash.as_ref() != Some(&settings.token_sha256) {
        return Err(Code::Unauthenticated.error("the access token is missing or wrong"));
    }
    request.extensions_mut().insert(settings);
    Ok(next.run(request).await)
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub settings: Settings,
    pub user: User,
}

#[derive(Deserialize)]
struct UserQuery {
    username: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    /// A call names its user as in basic authentication, and a file's URL in its query.
    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let of_header = || {
            let login = parts.headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
            Some(
                String::from_utf8(BASE64_STANDARD.decode(login).ok()?)
                    .ok()?
                    .split(':')
                    .next()?
                    .to_owned(),
            )
        };
        let of_query =
            Query::<UserQuery>::try_from_uri(&parts.uri).ok().and_then(|it| it.0.username);
        let name = of_query.or_else(of_header).filter(|name| !name.is_empty());
        Self::new(parts.extensions.remove().unwrap_or_default(), name)
    }
}

impl Caller {
    pub fn new(settings: Settings, user: Option<String>) -> Result<Self> {
        let user =
            User::find(user.as_deref().or(settings.user.as_deref()).unwrap_or(DEFAULT_USER))?;
        Ok(Self { settings, user })
    }

    /// A relative path starts at the user's home. An empty one is the template's working folder.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = Some(path).filter(|it| !it.is_empty()).or(self.settings.workdir.as_deref());
        let path = Path::new(path.unwrap_or_default());
        normalize(&self.user.home.join(path.strip_prefix("~").unwrap_or(path)))
    }
}

/// Makes a path absolute, and removes each `.` and `..` by its text alone.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}

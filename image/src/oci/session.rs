//! Single requests to one repository of a registry, with the login that it asks for.

use std::time::Duration;
use std::{env, iter};

use http_auth::ChallengeParser;
use mvm_api::Credentials;
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Client, NoProxy, Proxy, RequestBuilder, Response, StatusCode};
use serde::Deserialize;

use super::Reference;
use super::reference::DOCKER_HUB;
use super::retry::Failure;
use crate::error::one_line;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit for reading a whole token or manifest, however slowly it trickles in.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TOKEN_OR_ERROR: u64 = 1 << 20;

/// An HTTP client for one repository, and its current login.
pub(super) struct Session {
    client: Client,
    reference: Reference,
    credentials: Option<Credentials>,
    login: Mutex<Login>,
}

/// How requests are authorised.
#[derive(Clone)]
enum Login {
    /// The registry has not asked for a login.
    None,
    Basic,
    Bearer(HeaderValue),
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

#[derive(Deserialize)]
struct ErrorBody {
    errors: Vec<ErrorDetail>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorDetail {
    code: String,
    message: String,
}

impl Session {
    pub fn new(reference: Reference, credentials: Option<Credentials>) -> Result<Self> {
        let client = client(&reference).map_err(|it| request_error(&reference.to_string(), &it))?;
        Ok(Self { client, reference, credentials, login: Mutex::new(Login::None) })
    }

    /// Gets `path` under the repository. A 401 leads to a login, so an expired token is replaced.
    pub async fn get(
        &self,
        path: &str,
        headers: HeaderMap,
        object: &str,
    ) -> Result<Response, Failure> {
        let Reference { registry, repository, .. } = &self.reference;
        let scheme = if self.reference.is_loopback() { "http" } else { "https" };
        let host = if registry == DOCKER_HUB { "index.docker.io" } else { registry };
        let url = format!("{scheme}://{host}/v2/{repository}/{path}");
        let request = || {
            let request = self.client.get(&url).headers(headers.clone());
            match self.login.lock().clone() {
                Login::None => request,
                Login::Basic => self.with_credentials(request),
                Login::Bearer(token) => request.header(AUTHORIZATION, token),
            }
        };
        let mut reply = send(request(), object).await?;
        // Only the registry's own challenge is answered. The host that a blob is redirected to must
        // not choose where the credentials go.
        let is_own = reqwest::Url::parse(&url).is_ok_and(|it| it.origin() == reply.url().origin());
        if reply.status() == StatusCode::UNAUTHORIZED && is_own {
            let login = self.log_in(reply.headers(), object).await?;
            *self.login.lock() = login;
            reply = send(request(), object).await?;
        }
        if reply.status().is_success() { Ok(reply) } else { Err(self.refusal(reply, object).await) }
    }

    fn with_credentials(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Some(own) => request.basic_auth(&own.username, Some(&own.password)),
            None => request,
        }
    }

    /// Answers the challenge in the headers of a 401.
    async fn log_in(&self, headers: &HeaderMap, object: &str) -> Result<Login, Failure> {
        let Some((realm, service)) = bearer_challenge(headers) else { return Ok(Login::Basic) };
        let scope = format!("repository:{}:pull", self.reference.repository);
        let query: Vec<_> =
            iter::once(("scope", scope)).chain(service.map(|it| ("service", it))).collect();
        let reply =
            send(self.with_credentials(self.client.get(realm).query(&query)), object).await?;
        if !reply.status().is_success() {
            return Err(match self.refusal(reply, &format!("a token for {object}")).await {
                Failure::Final(_) => Failure::Final(self.denied(object)),
                other => other,
            });
        }
        let header = serde_json::from_slice(&body(reply, MAX_TOKEN_OR_ERROR, object).await?)
            .ok()
            .and_then(|it: Token| it.token.or(it.access_token))
            .and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        let (object, cause) = (object.to_owned(), "its token is malformed".to_owned());
        header.map(Login::Bearer).ok_or(Failure::Final(Error::Registry { object, cause }))
    }

    /// Classifies a reply that is no success.
    async fn refusal(&self, reply: Response, object: &str) -> Failure {
        let (status, asked) = (reply.status(), reply.headers().get(RETRY_AFTER));
        let asked = asked.and_then(|it| it.to_str().ok()?.parse().ok()).map(Duration::from_secs);
        let bytes = body(reply, MAX_TOKEN_OR_ERROR, object).await.unwrap_or_default();
        let errors = serde_json::from_slice(&bytes).map(|it: ErrorBody| it.errors);
        let ErrorDetail { code, message } = errors.into_iter().flatten().next().unwrap_or_default();
        let failed = |what: &str| Error::Registry {
            object: object.to_owned(),
            cause: one_line(format!("{what} ({status}) {message}")),
        };
        match (status.as_u16(), code.as_str()) {
            (429, _) | (_, "TOOMANYREQUESTS") => {
                Failure::Busy(failed("the registry's rate limit was reached"), asked)
            }
            (408 | 500 | 502.., _) => Failure::Busy(failed("the registry failed"), asked),
            (401 | 403, _) | (_, "DENIED" | "UNAUTHORIZED") => Failure::Final(self.denied(object)),
            // A manifest that lists a blob which is gone is the registry's fault.
            (404, code) if code != "BLOB_UNKNOWN" => {
                Failure::Final(Error::NotFound { object: object.to_owned() })
            }
            _ => Failure::Final(failed("the registry refused")),
        }
    }

    fn denied(&self, object: &str) -> Error {
        let how = match self.credentials {
            None => "without credentials",
            Some(_) => "with the credentials given",
        };
        Error::Denied { registry: self.reference.registry.clone(), object: object.to_owned(), how }
    }
}

fn client(reference: &Reference) -> reqwest::Result<Client> {
    // This fails only if the process has a TLS provider already, and any provider will do.
    #[allow(deprecated, reason = "the S3 client uses ring too, and aws-lc is a long build in C")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut client = Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .user_agent(concat!("mvm/", env!("CARGO_PKG_VERSION")));
    // A proxy has its own loopback, so a registry on ours must be reached directly. The client
    // applies exceptions only to a proxy that is set explicitly.
    let names = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
    let proxy = names.iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()));
    if let Some(proxy) = proxy.filter(|_| reference.is_loopback()) {
        let direct = NoProxy::from_string("localhost,127.0.0.0/8,::1");
        client = client.proxy(Proxy::http(proxy)?.no_proxy(direct));
    }
    client.build()
}

/// The URL of the token service, and the name that it knows the registry by.
fn bearer_challenge(headers: &HeaderMap) -> Option<(String, Option<String>)> {
    let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
    let mut challenges = values.flat_map(ChallengeParser::new).flatten();
    let bearer = challenges.find(|it| it.scheme.eq_ignore_ascii_case("Bearer"))?;
    let parameter = |name: &str| {
        let found = bearer.params.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.to_unescaped())
    };
    Some((parameter("realm")?, parameter("service")))
}

async fn send(request: RequestBuilder, object: &str) -> Result<Response, Failure> {
    request.send().await.map_err(|error| match error.is_builder() || error.is_redirect() {
        true => Failure::Final(request_error(object, &error.without_url())),
        false => broken(object, error),
    })
}

/// Reads a small body, and stops once it is longer than `limit`.
pub(super) async fn body(
    mut reply: Response,
    limit: u64,
    object: &str,
) -> Result<Vec<u8>, Failure> {
    let read = async {
        let mut bytes = Vec::new();
        while bytes.len() as u64 <= limit
            && let Some(piece) = reply.chunk().await.map_err(|error| broken(object, error))?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    };
    let timed = tokio::time::timeout(DOCUMENT_TIMEOUT, read).await;
    timed.map_err(|elapsed| Failure::Broken(request_error(object, &elapsed)))?
}

pub(super) fn broken(object: &str, error: reqwest::Error) -> Failure {
    Failure::Broken(request_error(object, &error.without_url()))
}

/// The error for a failed request. It gives only the innermost cause, which says what happened.
/// Outer causes repeat the URL, which may be a signed one.
fn request_error(object: &str, failure: &(dyn std::error::Error + 'static)) -> Error {
    let cause = iter::successors(Some(failure), |cause| cause.source()).last().unwrap_or(failure);
    Error::Registry { object: object.to_owned(), cause: one_line(cause) }
}

//! Builds AWS clients from a caller's environment, which need not be this process's.

use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{
    RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient,
};
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode};
use aws_smithy_http_client::{Builder, Connector};
use aws_smithy_runtime_api::client::http::{HttpClient, http_client_fn};
use aws_types::service_config::ServiceConfigKey;

use super::credentials::CheckedProvider;
use super::proxy::{self, Scheme};
use super::settings;
use crate::{AwsEnv, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit for one attempt at a request. It is long enough to upload a pack at 1 Mbit/s.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(90);
const FIRST_BACKOFF: Duration = Duration::from_millis(25);

/// The SDK's configuration for a caller, shared by the S3 and KMS clients.
pub(crate) async fn sdk_config(aws: &AwsEnv) -> Result<SdkConfig> {
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(ATTEMPT_TIMEOUT);
    let loaded = aws_config::defaults(BehaviorVersion::latest())
        .env(settings::sdk_env(aws).await?)
        .http_client(http_client(aws, Scheme::Https).await?)
        .timeout_config(timeouts.build())
        .load()
        .await;
    let mut config = loaded.to_builder();
    if let Some(chain) = loaded.credentials_provider() {
        config = config
            .credentials_provider(SharedCredentialsProvider::new(CheckedProvider::new(chain, aws)));
    }
    if loaded.region().is_none() {
        config = config.region(Region::from_static("us-east-1"));
    }
    let retries = loaded.retry_config().cloned().unwrap_or_else(RetryConfig::standard);
    Ok(config.retry_config(retries.with_initial_backoff(FIRST_BACKOFF)).build())
}

/// Builds an S3 client that never retries by itself. Also returns the endpoint, if it is not
/// Amazon's, and how many attempts the caller's settings allow. `region` overrides the caller's
/// region.
pub(super) async fn client(
    aws: &AwsEnv,
    region: Option<String>,
) -> Result<(Client, Option<String>, u32)> {
    let shared = sdk_config(aws).await?;
    let endpoint = custom_endpoint(&shared);
    let mut config =
        aws_sdk_s3::config::Builder::from(&shared).retry_config(RetryConfig::disabled());
    if let Some(region) = region {
        config = config.region(Region::new(region));
    }
    if endpoint.as_ref().is_some_and(|url| url.to_ascii_lowercase().starts_with("http://")) {
        config = config.http_client(http_client(aws, Scheme::Http).await?);
    }
    if endpoint.is_some() {
        // Other servers seldom have a DNS name for each bucket, or the newer checksums.
        config = config
            .force_path_style(true)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    }
    let attempts = shared.retry_config().map_or(1, RetryConfig::max_attempts);
    Ok((Client::from_conf(config.build()), endpoint, attempts))
}

/// Builds an HTTP client with the caller's CA bundle and proxy. A client takes only one proxy, so
/// it gets the proxy for URLs of `scheme`, and reaches other URLs directly.
async fn http_client(aws: &AwsEnv, scheme: Scheme) -> Result<SharedHttpClient> {
    let proxy = proxy::config(aws, scheme)?;
    // Loading the host's root certificates takes over 10 ms, and plain HTTP needs them only for a
    // proxy.
    let needs_roots = matches!(scheme, Scheme::Https) || !proxy.is_disabled();
    let mut trust = if needs_roots { TrustStore::default() } else { TrustStore::empty() };
    if let Some(path) = aws.get("AWS_CA_BUNDLE").filter(|_| needs_roots) {
        trust = TrustStore::empty().with_pem_certificate(settings::ca_bundle(path).await?);
    }
    let context = TlsContext::builder()
        .with_trust_store(trust)
        .build()
        .map_err(|cause| Error::Invalid(format!("cannot set up TLS: {cause}")))?;
    let client = Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder().proxy_config(proxy.clone());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
        let connector = connector.tls_provider(tls::Provider::Rustls(CryptoMode::Ring));
        connector.tls_context(context.clone()).build()
    });
    // The client itself would load the root certificates as soon as a client of the SDK is built on
    // it, even one that is never used, as those for credentials mostly are. This wrapper waits for
    // the first request.
    Ok(http_client_fn(move |settings, components| client.http_connector(settings, components)))
}

/// The S3 endpoint that the caller's environment or profile sets, if any.
fn custom_endpoint(shared: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()
        .ok()?;
    let for_s3 = shared.service_config().and_then(|config| config.load_config(key));
    for_s3.or_else(|| shared.endpoint_url().map(str::to_owned))
}

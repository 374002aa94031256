//! Reads Nomad's service catalogue, with the settings of Nomad's own command line.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::{env, fs, iter};

use reqwest::{Certificate, Client, Url};
use serde::Deserialize;

const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";

pub(crate) struct Nomad {
    client: Client,
    base: Url,
    token: Option<String>,
    namespace: Option<String>,
}

/// The part of a service's registration that says where it is.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registration {
    address: IpAddr,
    port: u16,
}

impl Nomad {
    /// Uses `NOMAD_ADDR`, which may be `unix://PATH`, `NOMAD_CACERT`, `NOMAD_TOKEN` and `NOMAD_NAMESPACE`.
    pub fn from_env() -> Result<Self, String> {
        // This fails only if the process has a TLS provider already, and any provider will do.
        #[allow(
            deprecated,
            reason = "the S3 client uses ring too, and aws-lc is a long build in C"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let variable =
            |name| env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let mut address = variable("NOMAD_ADDR").unwrap_or(DEFAULT_ADDRESS.to_owned());
        // A redirect or a proxy would be sent the token.
        let mut client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if let Some(path) = address.strip_prefix("unix://") {
            (client, address) = (client.unix_socket(path), "http://localhost".to_owned());
        }
        if let Some(path) = variable("NOMAD_CACERT") {
            let pem = fs::read(&path).map_err(|cause| format!("cannot read {path}: {cause}"))?;
            client = client
                .tls_certs_only(Certificate::from_pem_bundle(&pem).map_err(|it| describe(&it))?);
        } else if !address.starts_with("https") {
            // A host need not have any root certificates.
            client = client.tls_certs_only([]);
        }
        let base =
            Url::parse(&address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        Ok(Self {
            client: client.build().map_err(|it| describe(&it))?,
            base: base.ok_or(format!(
                "write NOMAD_ADDR like {DEFAULT_ADDRESS} or unix:///run/nomad.sock"
            ))?,
            token: variable("NOMAD_TOKEN"),
            namespace: variable("NOMAD_NAMESPACE"),
        })
    }

    /// The addresses of a service's instances. `port` takes the place of those that they have registered.
    pub async fn instances(
        &self,
        service: &str,
        port: Option<u16>,
    ) -> Result<Vec<SocketAddr>, String> {
        let read = async {
            let url = self.base.join(&format!("/v1/service/{service}"))?;
            let mut request = self.client.get(url).query(&[("namespace", &self.namespace)]);
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            let body = request.send().await?.error_for_status()?.bytes().await?;
            Ok::<Vec<Registration>, Box<dyn Error + Send + Sync>>(serde_json::from_slice(&body)?)
        };
        let found = read
            .await
            .map_err(|it| format!("cannot ask Nomad for {service}: {}", describe(&*it)))?;
        Ok(found.iter().map(|it| SocketAddr::new(it.address, port.unwrap_or(it.port))).collect())
    }
}

/// An error's message with its causes, which reqwest's own message leaves out.
fn describe(error: &(dyn Error + 'static)) -> String {
    Vec::from_iter(iter::successors(Some(error), |&it| it.source()).map(ToString::to_string))
        .join(": ")
}

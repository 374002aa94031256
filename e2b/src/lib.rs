//! `mvm e2b`: a server that speaks the protocol of E2B's SDKs, and runs their sandboxes as mvm's VMs.
//!
//! It answers the control calls itself, and passes those for commands and files to `mvm-envd` in the
//! sandbox. What it knows of each sandbox, template and volume is in a file, so it can be restarted. This
//! crate knows mvm only through `mvm-client`.

#![forbid(unsafe_code)]

mod error;
mod guest;
mod ids;
mod network;
mod records;
mod routes;
mod sandboxes;
mod templates;
mod vms;
mod volumes;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mvm_builder::Builder;
use mvm_client::api::Name;
use mvm_http::{Server, Tls, Tokens};

use self::records::RecordFolder;
use self::routes::{Addresses, Gateway};
use self::sandboxes::Sandboxes;
use self::templates::{Builds, Catalog, TemplateBuilder, Uploads};
use self::vms::Vms;
use self::volumes::Volumes;

/// How long requests may take to finish once the gateway is told to stop. A command's stream is then cut
/// off, and the command goes on.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Options {
    pub listen: SocketAddr,
    /// The files of the certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub token_file: PathBuf,
    /// The domain under which a sandbox's ports are open without a token, unless its creator says otherwise.
    pub public_domain: Option<String>,
    /// The templates that all keys have, by their names.
    pub templates: Vec<(String, TemplateSource)>,
    /// How many VMs of each are kept ready.
    pub pool: u32,
    /// The size of those that are images.
    pub memory_bytes: u64,
    pub cpus: u32,
    /// How many sandboxes a key may have, running or paused.
    pub max_sandboxes: usize,
    /// The ranges that sandboxes with internet access and builds may reach besides public addresses.
    pub allow: Vec<String>,
    /// The registries that builds may pull from, besides the well-known public ones.
    pub registries: Vec<String>,
    pub ready_timeout_ms: Option<u64>,
    /// The folder for the gateway's records.
    pub folder: PathBuf,
    /// The file with the key that they are encrypted with. The first gateway makes it.
    pub record_key: PathBuf,
    /// The `mvm-envd` program.
    pub envd: PathBuf,
    /// It holds the client of the daemon, too.
    pub builder: Builder,
}

pub enum TemplateSource {
    Snapshot(Name),
    Image(Name),
}

/// Why the gateway cannot start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

fn start_error(cause: impl std::fmt::Display) -> StartError {
    StartError(cause.to_string())
}

/// Fails unless the gateway would be safe to run at this address, with these files.
pub fn check_access(
    listen: SocketAddr,
    has_tls: bool,
    token_file: PathBuf,
) -> Result<Tokens, StartError> {
    if !has_tls && !listen.ip().to_canonical().is_loopback() {
        return Err(StartError(format!(
            "{listen} is not on loopback, so it needs --tls-cert and --tls-key"
        )));
    }
    Tokens::open(token_file).map_err(start_error)
}

/// Prepares the templates, and serves until `stop` is ready. The sandboxes go on after that.
pub async fn serve(options: Options, stop: impl Future) -> Result<(), StartError> {
    let tokens = check_access(options.listen, options.tls.is_some(), options.token_file.clone())?;
    let tls = options.tls.clone().map(|(certificate, key)| Tls::open_with_http2(certificate, key));
    let tls = tls.transpose().map_err(start_error)?.map(Arc::new);
    let folder = RecordFolder::open(options.folder.clone(), options.record_key.clone());
    let folder = folder.map_err(start_error)?;
    // Clients wait in the backlog while the templates are prepared.
    let (listener, address) = mvm_http::listen(options.listen)
        .map_err(|cause| StartError(format!("cannot listen on {}: {cause}", options.listen)))?;
    let addresses = Addresses {
        scheme: if tls.is_some() { "https" } else { "http" },
        is_public: options.public_domain.is_some(),
        // Without a domain, the SDKs would make up names under E2B's own, and send requests there.
        domain: options.public_domain.clone().unwrap_or(format!("localhost:{}", address.port())),
    };
    let mut stop = std::pin::pin!(stop);
    let gateway = tokio::select! {
        opened = open(&options, &folder, tokens, addresses) => opened.map_err(|error| StartError(error.into_detail()))?,
        _ = &mut stop => return Ok(()),
    };
    let server = Server::start(listener, tls, routes::handler(gateway));
    tracing::info!(%address, "serving E2B's API");
    stop.await;
    if tokio::time::timeout(DRAIN_TIMEOUT, server.close()).await.is_err() {
        server.abort().await;
    }
    Ok(())
}

async fn open(
    options: &Options,
    folder: &RecordFolder,
    tokens: Tokens,
    addresses: Addresses,
) -> error::Result<Gateway> {
    let vms = Arc::new(Vms::new(options));
    let shared = templates::prepare_shared(&vms, options).await?;
    let catalog = Catalog::open(vms.clone(), folder, shared).await?;
    let uploads = Uploads::start(options.folder.clone());
    let builder = TemplateBuilder::new(options, vms.clone(), catalog.clone(), uploads.clone());
    let builds = Arc::new(Builds::new(catalog.clone(), builder));
    let volumes = Arc::new(Volumes::open(vms.clone(), folder)?);
    let sandboxes = Sandboxes::open(vms, folder, options.max_sandboxes).await?;
    Ok(Gateway { tokens, addresses, catalog, uploads, builds, volumes, sandboxes })
}

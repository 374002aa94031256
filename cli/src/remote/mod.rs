//! The daemon that `MVM_HOST` names, which may be on another machine.
//!
//! That daemon cannot open this machine's files, and must not be sent this machine's defaults. So
//! whatever would need either is refused here, before any call.

mod host;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use mvm_client::{Client, Endpoint, StoreOptions};
use mvm_store::{KeySource, StoreUrl};

use self::host::Host;
use crate::args::{Command, Key, Restart, Snapshot};
use crate::commands::from_env;
use crate::store_choice::StoreChoice;

const HOST: &str = "MVM_HOST";
/// Where Debian, Red Hat and SUSE keep the authorities that the system trusts.
const SYSTEM_AUTHORITIES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

pub fn is_set() -> bool {
    env::var_os(HOST).is_some_and(|value| !value.is_empty())
}

/// Returns a client of the daemon that `MVM_HOST` names, if it is set.
pub fn client(store: &StoreChoice) -> Result<Option<Client>> {
    let authority = path_in("MVM_TLS_CA");
    let Some(host) = from_env(HOST, |text| Host::parse(text, authority.is_some()))? else {
        return Ok(None);
    };
    let (endpoint, token) = match host {
        Host::Unix(path) => (Endpoint::unix(path), None),
        Host::Loopback(address) => (Endpoint::tcp(address), token()?),
        Host::Tls(address) => (tls_endpoint(address, authority)?, token()?),
    };
    let client = Client::new(endpoint).with_store(&store_options(store)?);
    Ok(Some(token.map_or(client.clone(), |token| client.with_token(&token))))
}

/// Fails if `MVM_HOST` is set, since `path` is one that the daemon would have to open.
pub fn refuse_file(path: &Path, remedy: &str) -> Result<()> {
    let path = path.display();
    ensure!(!is_set(), "the daemon at {HOST} cannot reach {path} on this machine; {remedy}");
    Ok(())
}

/// Refuses the commands and flags that cannot mean what they say while `MVM_HOST` is set.
pub fn check_command(command: &Command) -> Result<()> {
    let local_only = match command {
        _ if !is_set() => return Ok(()),
        Command::Doctor => "doctor",
        Command::Bench(_) => "bench",
        Command::E2b(_) => "e2b",
        Command::Build(_) => "build",
        Command::Shutdown { .. } => "shutdown",
        Command::Snapshot(Snapshot::Serve(_)) => "snapshot serve",
        Command::Snapshot(Snapshot::Copy { to, target, .. }) => {
            return check_store(Some(to), target.to_key.as_ref());
        }
        Command::Key(Key::Change { new }) => return check_store(None, Some(new)),
        Command::Run(run) => {
            return check_boot_files(run.machine.kernel.iter().chain(&run.machine.initrd));
        }
        Command::Start(start) | Command::Restart(Restart { start, .. }) => {
            return check_boot_files(start.kernel.iter());
        }
        _ => return Ok(()),
    };
    bail!("`mvm {local_only}` works only on its own machine; run it there, or unset {HOST}")
}

fn check_boot_files<'a>(mut files: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let remedy = "give the absolute path that it has on the daemon's host";
    files.try_for_each(|it| if it.is_absolute() { Ok(()) } else { refuse_file(it, remedy) })
}

fn check_store(url: Option<&StoreUrl>, key: Option<&KeySource>) -> Result<()> {
    if let Some(StoreUrl::Dir(path)) = url {
        refuse_file(path, "use a store on S3, or the store in the daemon's config.toml")?;
    }
    if let Some(KeySource::File(path)) = key {
        refuse_file(path, "use a key in KMS, or the key in the daemon's config.toml")?;
    }
    Ok(())
}

/// The user's AWS credentials go along only with a store or a key that the user has named. The
/// variables that lead to files or proxies on this machine never do.
fn store_options(store: &StoreChoice) -> Result<StoreOptions> {
    check_store(store.url.as_ref(), store.key.as_ref())?;
    let mut options = store.to_options();
    let needs_aws = store.url.is_some() || matches!(store.key, Some(KeySource::Kms(_)));
    options.environment.retain(|(name, _)| needs_aws && name.starts_with("AWS_"));
    let is_local = |name: &str| ["PROFILE", "_FILE", "_BUNDLE"].iter().any(|it| name.ends_with(it));
    if let Some((name, _)) = options.environment.iter().find(|(name, _)| is_local(name)) {
        bail!(
            "{name} leads to a file on this machine, which the daemon at {HOST} cannot read; \
             unset it, and put the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
    }
    Ok(options)
}

fn tls_endpoint(address: String, authority: Option<PathBuf>) -> Result<Endpoint> {
    let of_system = || SYSTEM_AUTHORITIES.into_iter().map(PathBuf::from).find(|it| it.exists());
    let file = authority.or_else(|| path_in("SSL_CERT_FILE")).or_else(of_system);
    let file = file.context("this machine trusts no certificate; set MVM_TLS_CA to a PEM file")?;
    let endpoint = fs::read(&file).and_then(|trusted| Endpoint::tls(&address, &trusted));
    endpoint.with_context(|| format!("cannot check {address} against {}", file.display()))
}

/// `MVM_TOKEN`, or else the first token of `MVM_TOKEN_FILE`, which has the form of the daemon's file.
fn token() -> Result<Option<String>> {
    let check = |token: &str| match token.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(token.to_owned()),
        false => Err("a token is ASCII characters, with no space"),
    };
    let (given, file) = (from_env("MVM_TOKEN", check)?, path_in("MVM_TOKEN_FILE"));
    let Some(file) = file.filter(|_| given.is_none()) else { return Ok(given) };
    let read = || {
        let text = fs::read_to_string(&file)?;
        let lines = text.trim_start_matches('\u{feff}').lines();
        let mut words = lines.filter_map(|line| line.split_whitespace().next());
        let first = words.find(|word| !word.starts_with('#')).context("it holds no token")?;
        check(first).map(Some).map_err(anyhow::Error::msg)
    };
    read().with_context(|| format!("cannot use MVM_TOKEN_FILE, {}", file.display()))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

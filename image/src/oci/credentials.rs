//! A registry's credentials, from where `docker login` keeps them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use mvm_api::Credentials;

use super::json::without_bom;
use super::reference::{DOCKER_HUB, Reference};
use crate::error::one_line;
use crate::{Error, Result};

/// The name under which Docker files its credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// The user name that is sent with an identity token. Azure's registry, the main issuer of such
/// tokens, expects it.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

impl Reference {
    /// Finds the credentials for this reference's registry. It looks in this process's
    /// `$DOCKER_CONFIG` or `~/.docker`, and runs the credential helper that is named there, if any.
    /// It blocks.
    pub fn docker_credentials(&self) -> Result<Option<Credentials>> {
        let named = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
        match named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker"))) {
            Some(folder) => self.credentials_in(&folder.join("config.json")),
            None => Ok(None),
        }
    }

    pub(crate) fn credentials_in(&self, config: &Path) -> Result<Option<Credentials>> {
        let failed = |cause| Error::Credentials { config: config.to_owned(), cause };
        let bytes = match fs::read(config) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|cause| failed(cause.to_string()))?,
        };
        let json = without_bom(&bytes).trim_ascii();
        if json.is_empty() {
            return Ok(None);
        }
        let mut json: serde_json::Value = serde_json::from_slice(json)
            .map_err(|cause| failed(format!("it does not parse: {cause}")))?;
        drop_blanks(&mut json);
        let server = if self.registry == DOCKER_HUB { DOCKER_HUB_KEY } else { &self.registry };
        let server = docker_hub_name(&json, server).unwrap_or(server);
        match docker_credential::get_credential_from_reader(json.to_string().as_bytes(), server) {
            Ok(DockerCredential::UsernamePassword(username, password)) => {
                Ok((!password.is_empty()).then_some(Credentials { username, password }))
            }
            Ok(DockerCredential::IdentityToken(password)) => {
                Ok(Some(Credentials { username: TOKEN_USER.to_owned(), password }))
            }
            Err(Failure::NoCredentialConfigured) => Ok(None),
            // The helpers' protocol has no code for this case, only these words.
            Err(Failure::HelperFailure { stdout, .. })
                if stdout.contains("credentials not found") =>
            {
                Ok(None)
            }
            Err(Failure::HelperFailure { helper, stdout, stderr }) => {
                Err(failed(one_line(format!("{helper} failed: {stdout} {stderr}"))))
            }
            Err(Failure::HelperCommunicationError) => {
                Err(failed("the credential helper that it names cannot be run".to_owned()))
            }
            Err(cause) => Err(failed(cause.to_string().to_lowercase())),
        }
    }
}

/// Removes empty and null fields, which Docker treats as absent. The JSON parser's limit bounds the
/// depth of the recursion.
fn drop_blanks(json: &mut serde_json::Value) {
    if let Some(fields) = json.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && value != "");
        fields.values_mut().for_each(drop_blanks);
    }
}

/// If `server` is Docker Hub, the name under which the configuration has it. Other tools use other
/// names than Docker does.
fn docker_hub_name(json: &serde_json::Value, server: &str) -> Option<&'static str> {
    let has = |name: &&str| json["auths"].get(name).or(json["credHelpers"].get(name)).is_some();
    let names = [DOCKER_HUB_KEY, "index.docker.io", DOCKER_HUB];
    names.into_iter().find(has).filter(|_| server == DOCKER_HUB_KEY)
}

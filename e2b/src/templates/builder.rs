//! Builds one version of a template, by the same path as `mvm build`.

use std::collections::BTreeMap;
use std::sync::Arc;

use mvm_builder::{Builder, Context, ContextFile, Dockerfile};
use mvm_client::api::{Credentials, ImageSource, ImportImage, Name};
use serde::Deserialize;

use super::dockerfile::{ENVD, Step, Translation};
use super::{Catalog, Uploads, Version, prepare};
use crate::error::{Error, Result};
use crate::guest::GuestSetup;
use crate::ids::{self, Owner};
use crate::network::Egress;
use crate::vms::{Size, Vms};
use crate::{Options, TemplateSource};

/// The host pulls a build's base image. So a user may name only these, and no server of a private network.
const PUBLIC_REGISTRIES: [&str; 6] =
    ["docker.io", "gcr.io", "ghcr.io", "mcr.microsoft.com", "public.ecr.aws", "quay.io"];
/// The least RAM in which Buildah works well.
const MIN_BUILDER_MEMORY: u64 = 512 << 20;

/// The steps of a build.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct BuildRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Login {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        account: String,
    },
    Aws {},
}

/// One build.
pub(super) struct Job<'a> {
    pub owner: &'a Owner,
    /// The name of the new image and of its snapshot.
    pub name: Name,
    /// The image of an earlier version.
    pub previous: Option<Name>,
    pub size: Size,
    pub request: BuildRequest,
    pub log: Arc<dyn Fn(&str) + Send + Sync>,
}

pub(crate) struct TemplateBuilder {
    vms: Arc<Vms>,
    catalog: Arc<Catalog>,
    uploads: Arc<Uploads>,
    builder: Builder,
    registries: Vec<String>,
}

impl BuildRequest {
    pub(super) fn check(&self) -> Result<()> {
        match self.from_image_registry {
            Some(Login::Aws {}) => {
                Err(Error::unsupported("logins to ECR; give from_image the user AWS and a token"))
            }
            _ => Ok(()),
        }
    }
}

impl TemplateBuilder {
    pub fn new(
        options: &Options,
        vms: Arc<Vms>,
        catalog: Arc<Catalog>,
        uploads: Arc<Uploads>,
    ) -> Self {
        let registries = [&PUBLIC_REGISTRIES.map(String::from), &options.registries[..]].concat();
        Self { vms, catalog, uploads, builder: options.builder.clone(), registries }
    }

    /// At each moment, `step` names the step that a failure belongs to.
    pub(super) async fn build(&self, job: Job<'_>, step: &mut String) -> Result<Version> {
        let Job { owner, name, previous, size, request, log } = job;
        let (base, setup) = self.find_base(owner, &request).await?;
        let translation = Translation::new(&request.steps, setup)?;
        let hashes = request.steps.iter().filter_map(|step| step.files_hash.as_deref());
        let mut files = self.uploads.gather(owner, hashes)?;
        files.push(ContextFile::new(ENVD.into(), 0o755, tokio::fs::read(&self.vms.envd).await?));
        let steps = mvm_builder::Build {
            name: name.clone(),
            previous,
            dockerfile: Dockerfile::parse(&translation.text(), BTreeMap::new(), None)
                .map_err(Error::invalid)?,
            bases: vec![base],
            context: Context::of_files(files),
            secrets: BTreeMap::new(),
            // One key's steps must not reach another's cache.
            cache: ids::derived_name(
                "e2b-cache-",
                &[owner.0.as_bytes(), self.builder.host_cache().as_str().as_bytes()],
            )?,
            reuses_steps: !request.force
                && request.steps.iter().all(|step| step.force != Some(true)),
            memory_bytes: size.memory_bytes.max(MIN_BUILDER_MEMORY),
            cpus: size.cpus,
            instance: self.vms.instance(&name, "build", Some(&Egress::default()))?,
        };
        let logged = log.clone();
        let built = self.builder.build(steps, move |line| logged(line)).await;
        built.map_err(|error| explain(error, &translation, step))?;

        "finalize".clone_into(step);
        let old = translation.setup;
        let setup = GuestSetup {
            start_cmd: request.start_cmd.or(old.start_cmd),
            ready_cmd: request.ready_cmd.or(old.ready_cmd),
            ..old
        };
        let source = TemplateSource::Image(name.clone());
        prepare::prepare(&self.vms, (&source, size), &setup, &name, &*log).await?;
        prepare::describe(&self.vms, name.clone(), Some(name), setup).await
    }

    /// Returns the image to build on, and what its template sets.
    async fn find_base(&self, owner: &Owner, request: &BuildRequest) -> Result<(Name, GuestSetup)> {
        if let Some(reference) = &request.from_template {
            let Version { image, setup, .. } = self.catalog.find(owner, reference)?.version;
            return Ok((
                image.ok_or_else(|| {
                    Error::unsupported("building on a template that is a snapshot")
                })?,
                setup,
            ));
        }
        let reference =
            request.from_image.clone().ok_or_else(|| Error::invalid("the build has no base"))?;
        let registry = registry_of(&reference);
        if !self.registries.iter().any(|known| known.eq_ignore_ascii_case(registry)) {
            return Err(Error::invalid(format!(
                "this gateway does not pull from {registry}; its operator can add it with --registry"
            )));
        }
        let credentials = match &request.from_image_registry {
            Some(Login::Registry { username, password }) => Some((username.as_str(), password)),
            Some(Login::Gcp { account }) => Some(("_json_key", account)),
            Some(Login::Aws {}) | None => None,
        };
        let credentials = credentials.map(|(user, password)| Credentials {
            username: user.into(),
            password: password.clone(),
        });
        let name =
            Some(ids::derived_name("e2b-base-", &[owner.0.as_bytes(), reference.as_bytes()])?);
        let pull = ImportImage {
            source: ImageSource::Registry(reference),
            name,
            force: true,
            credentials,
        };
        Ok((self.vms.client.import_image(&pull).await?.info.name, GuestSetup::default()))
    }
}

/// The registry of a reference. Whatever could be read as a host counts as one.
fn registry_of(reference: &str) -> &str {
    let is_repository = |first: &str| {
        first != "localhost"
            && first
                .bytes()
                .all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || b"-_".contains(&it))
    };
    reference
        .split_once('/')
        .map(|(first, _)| first)
        .filter(|first| !is_repository(first))
        .unwrap_or("docker.io")
}

/// Converts the builder's error, and sets `step` to the SDK's step that has caused it.
fn explain(error: mvm_builder::Error, translation: &Translation, step: &mut String) -> Error {
    match error {
        mvm_builder::Error::Step { line, cause, .. } => {
            let number = translation.lines.get(line - 1).map_or(0, |(_, number)| *number);
            *step = number.to_string();
            Error::invalid(format!("step {number} has failed: {cause}"))
        }
        mvm_builder::Error::Daemon(error) => error.into(),
        mvm_builder::Error::Builder(_) => Error::invalid(error),
        mvm_builder::Error::Invalid(_) | mvm_builder::Error::System { .. } => {
            Error::internal(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_another_host_passes_for_docker_hub() {
        for reference in ["python:3", "e2bdev/base", "docker.io/library/python"] {
            assert_eq!(registry_of(reference), "docker.io");
        }
        for reference in [
            "localhost/a",
            "LocalHost/a",
            " localhost/a",
            "10.0.0.1/a",
            "host:5000/a",
            "[::1]/a",
            "docker://h/a",
        ] {
            assert_ne!(registry_of(reference), "docker.io", "{reference}");
        }
    }
}

//! Builds the SDKs' templates, by the same path as `mvm build`. A build and its log last as long as this
//! process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvm_builder::{Builder, Dockerfile};
use mvm_client::api::{Credentials, ImageSource, ImportImage, Instance, Name, precise_timestamp};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::dockerfile::{ENVD, Step, Translation};
use super::{Catalog, Template, Uploads, Version, prepare};
use crate::error::{Error, Result};
use crate::guest::GuestSetup;
use crate::ids::{self, Owner};
use crate::network::Egress;
use crate::vms::{Size, Vms};
use crate::{Options, TemplateSource};

/// The host pulls a build's base image. So a user may name only these, and no server of a private network.
const PUBLIC_REGISTRIES: [&str; 6] =
    ["docker.io", "gcr.io", "ghcr.io", "mcr.microsoft.com", "public.ecr.aws", "quay.io"];
/// How long a build may take, and how long it is remembered after its request.
const TIMEOUT: Duration = Duration::from_secs(3600);
const LIFETIME: Duration = Duration::from_secs(2 * 3600);
const MAX_UNFINISHED: usize = 20;
const MAX_REMEMBERED: usize = 200;
const MAX_LOG_BYTES: usize = 4 << 20;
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

enum Status {
    Waiting,
    Building,
    Ready,
    /// With the SDK's name of the step that has failed.
    Failed {
        message: String,
        step: String,
    },
}

struct Build {
    id: String,
    template: Template,
    tags: Vec<String>,
    size: Size,
    requested: Instant,
    status: Mutex<Status>,
    /// The lines of output with their times, and their total length.
    log: Mutex<(Vec<(SystemTime, String)>, usize)>,
}

pub(crate) struct Builds {
    vms: Arc<Vms>,
    catalog: Arc<Catalog>,
    uploads: Arc<Uploads>,
    builder: Builder,
    registries: Vec<String>,
    all: Mutex<BTreeMap<String, Arc<Build>>>,
}

impl Build {
    fn log(&self, line: &str) {
        let (lines, bytes) = &mut *self.log.lock();
        if *bytes < MAX_LOG_BYTES {
            *bytes += line.len() + size_of::<(SystemTime, String)>();
            lines.push((
                SystemTime::now(),
                if *bytes < MAX_LOG_BYTES { line } else { "The log is full" }.to_owned(),
            ));
        }
    }
}

impl Builds {
    pub fn new(
        options: &Options,
        vms: Arc<Vms>,
        catalog: Arc<Catalog>,
        uploads: Arc<Uploads>,
    ) -> Self {
        let registries = PUBLIC_REGISTRIES
            .map(String::from)
            .into_iter()
            .chain(options.registries.clone())
            .collect();
        Self {
            vms,
            catalog,
            uploads,
            builder: options.builder.clone(),
            registries,
            all: Mutex::default(),
        }
    }

    /// Notes a build that is to give `template` these tags, and returns its id.
    pub fn request(&self, template: Template, tags: Vec<String>, size: Size) -> Result<String> {
        self.catalog.check_room(&template, &tags)?;
        let (mut all, id) = (self.all.lock(), ids::uuid()?);
        let is_finished =
            |build: &Build| matches!(*build.status.lock(), Status::Ready | Status::Failed { .. });
        all.retain(|_, build| build.requested.elapsed() < LIFETIME || Arc::strong_count(build) > 1);
        let own = Vec::from_iter(
            all.values().filter(|build| build.template.owner == template.owner).cloned(),
        );
        if own.len() >= MAX_REMEMBERED {
            let oldest =
                own.iter().filter(|build| is_finished(build)).min_by_key(|build| build.requested);
            all.remove(
                &oldest
                    .ok_or_else(|| Error::too_many(MAX_REMEMBERED, "builds that have not ended"))?
                    .id,
            );
        }
        let (requested, status) = (Instant::now(), Status::Waiting.into());
        all.insert(
            id.clone(),
            Build {
                id: id.clone(),
                template,
                tags,
                size,
                requested,
                status,
                log: Mutex::default(),
            }
            .into(),
        );
        Ok(id)
    }

    /// Starts a build in the background.
    pub fn start(self: Arc<Self>, owner: &Owner, id: &str, request: BuildRequest) -> Result<()> {
        let build = self.get(owner, id)?;
        if matches!(request.from_image_registry, Some(Login::Aws {})) {
            return Err(Error::unsupported(
                "logins to ECR; give from_image the user AWS and a token",
            ));
        }
        let all = self.all.lock();
        let is_running = |other: &&Arc<Build>| {
            other.template.owner == *owner && matches!(*other.status.lock(), Status::Building)
        };
        if all.values().filter(is_running).count() >= MAX_UNFINISHED {
            return Err(Error::too_many(MAX_UNFINISHED, "builds at once"));
        }
        match &mut *build.status.lock() {
            status @ Status::Waiting => *status = Status::Building,
            _ => return Err(Error::invalid("the build has been started already")),
        }
        drop(all);
        tokio::spawn(async move {
            let mut step = "base".to_owned();
            let expired =
                || Err(Error::invalid(format!("the build did not end in {} s", TIMEOUT.as_secs())));
            let built = timeout(TIMEOUT, self.run(&build, request, &mut step))
                .await
                .unwrap_or_else(|_| expired());
            *build.status.lock() = built.map_or_else(
                |error| Status::Failed { message: error.report(), step },
                |()| Status::Ready,
            );
        });
        Ok(())
    }

    /// E2B's `TemplateBuildInfo`, with the log from line `offset` on.
    pub fn describe(&self, owner: &Owner, id: &str, offset: usize, limit: usize) -> Result<Value> {
        let build = self.get(owner, id)?;
        let mut described = match &*build.status.lock() {
            Status::Waiting => json!({"status": "waiting"}),
            Status::Building => json!({"status": "building"}),
            Status::Ready => json!({"status": "ready"}),
            Status::Failed { message, step } => {
                json!({"status": "error", "reason": {"message": message, "step": step}})
            }
        };
        let lines = Vec::from_iter(build.log.lock().0.iter().skip(offset).take(limit).cloned());
        let entry = |(time, line): &(_, _)| json!({"timestamp": precise_timestamp(*time), "level": "info", "message": line});
        described["logEntries"] = lines.iter().map(entry).collect();
        described["logs"] = lines.into_iter().map(|(_, line)| line).collect();
        (described["templateID"], described["buildID"]) =
            (build.template.id.as_str().into(), id.into());
        Ok(described)
    }

    fn get(&self, owner: &Owner, id: &str) -> Result<Arc<Build>> {
        let build = self.all.lock().get(id).filter(|build| build.template.owner == *owner).cloned();
        build.ok_or_else(|| {
            Error::not_found("such build; a restart of the gateway ends and forgets them")
        })
    }

    /// At each moment, `step` names the step that a failure belongs to.
    async fn run(
        &self,
        build: &Arc<Build>,
        request: BuildRequest,
        step: &mut String,
    ) -> Result<()> {
        let owner = &build.template.owner;
        let (base, setup) = self.find_base(owner, &request).await?;
        let translation = Translation::new(&request.steps, setup)?;
        let hashes = request.steps.iter().filter_map(|step| step.files_hash.as_deref());
        let context = self.uploads.gather(owner, hashes)?;
        tokio::fs::copy(&self.vms.envd, context.path().join(ENVD)).await?;
        let name = ids::random_name("e2b-")?;
        let steps = mvm_builder::Build {
            dockerfile: Dockerfile::parse(&translation.text(), BTreeMap::new(), None)
                .map_err(Error::invalid)?,
            bases: vec![base],
            ignore_file: context.path().join(".dockerignore"),
            context: context.path().to_owned(),
            secrets: BTreeMap::new(),
            // One key's steps must not reach another's cache.
            cache: ids::derived_name(
                "e2b-cache-",
                &[owner.0.as_bytes(), mvm_builder::host_cache().as_str().as_bytes()],
            )?,
            reuses_steps: !request.force
                && request.steps.iter().all(|step| step.force != Some(true)),
            memory_bytes: build.size.memory_bytes.max(MIN_BUILDER_MEMORY),
            cpus: build.size.cpus,
            instance: Instance {
                name: None,
                ..self.vms.instance(&name, "build", Some(&Egress::default()))?
            },
        };
        let logged = build.clone();
        let built = self.builder.build(steps, move |line| logged.log(line)).await;
        built
            .map_err(|error| explain(error, &translation, step))?
            .import(&name)
            .await
            .map_err(Error::internal)?;

        "finalize".clone_into(step);
        let (start_cmd, ready_cmd) = (request.start_cmd, request.ready_cmd);
        let old = translation.setup;
        let setup = GuestSetup {
            start_cmd: start_cmd.or(old.start_cmd),
            ready_cmd: ready_cmd.or(old.ready_cmd),
            ..old
        };
        let source = TemplateSource::Image(name.clone());
        if let Err(error) =
            prepare::prepare(&self.vms, (&source, build.size), &setup, &name, &|line| {
                build.log(line)
            })
            .await
        {
            let _ = self.vms.client.remove_image(&name, false).await;
            return Err(error);
        }
        let version = prepare::describe(&self.vms, name.clone(), Some(name), setup).await?;
        self.catalog
            .add(
                build.template.clone(),
                &build.tags,
                &Version { build_id: build.id.clone(), ..version },
            )
            .await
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

//! The builds that the SDKs have asked for, with their states and logs. They last as long as this process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvm_client::api::precise_timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::builder::Job;
use super::{BuildRequest, Catalog, Template, TemplateBuilder, Version};
use crate::error::{Error, Result};
use crate::ids::{self, Owner};
use crate::vms::Size;

/// How long a build may take, and how long it is remembered after its request.
const TIMEOUT: Duration = Duration::from_secs(3600);
const LIFETIME: Duration = Duration::from_secs(2 * 3600);
const MAX_UNFINISHED: usize = 20;
const MAX_REMEMBERED: usize = 200;
const MAX_LOG_BYTES: usize = 4 << 20;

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
    catalog: Arc<Catalog>,
    builder: TemplateBuilder,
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
    pub fn new(catalog: Arc<Catalog>, builder: TemplateBuilder) -> Self {
        Self { catalog, builder, all: Mutex::default() }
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
        request.check()?;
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
            let built = self.run(&build, request, &mut step).await;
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

    /// At each moment, `step` names the step that a failure belongs to.
    async fn run(
        &self,
        build: &Arc<Build>,
        request: BuildRequest,
        step: &mut String,
    ) -> Result<()> {
        let make = |name| async move {
            let (owner, size, logged) = (&build.template.owner, build.size, build.clone());
            let log = Arc::new(move |line: &str| logged.log(line));
            let previous = self.catalog.last_image(&build.template.id);
            let built = self.builder.build(Job { owner, name, previous, size, request, log }, step);
            let expired =
                |_| Error::invalid(format!("the build did not end in {} s", TIMEOUT.as_secs()));
            let version = timeout(TIMEOUT, built).await.map_err(expired)??;
            Ok(Version { build_id: build.id.clone(), ..version })
        };
        self.catalog.add(build.template.clone(), &build.tags, make).await
    }

    fn get(&self, owner: &Owner, id: &str) -> Result<Arc<Build>> {
        let build = self.all.lock().get(id).filter(|build| build.template.owner == *owner).cloned();
        build.ok_or_else(|| {
            Error::not_found("such build; a restart of the gateway ends and forgets them")
        })
    }
}

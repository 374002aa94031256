//! Which templates there are, and which snapshot each of their tags stands for.
//!
//! A version's snapshot and image have one name. While no template has that name, it is recorded as
//! *pending*, so that the next gateway removes what this one has left in the store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mvm_client::api::Name;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::error::{Error, Result, if_found};
use crate::guest::GuestSetup;
use crate::ids::{self, Owner};
use crate::records::{RecordFolder, Records};
use crate::vms::{Size, Vms};

pub(crate) const DEFAULT_TAG: &str = "default";
const MAX_TEMPLATES: usize = 1000;
const MAX_TAGS: usize = 100;
/// The daemon may still be storing what an earlier gateway has asked for, so that gateway's pending names
/// are removed again this many times.
const LATE_REMOVALS: usize = 120;
const LATE_REMOVAL_INTERVAL: Duration = Duration::from_secs(30);

/// One build of a template, or one snapshot of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Version {
    pub build_id: String,
    /// The snapshot, in which the sandbox's server is running.
    pub snapshot: Name,
    /// The image that it was booted from. Volumes and builds need one.
    pub image: Option<Name>,
    pub pool: Option<Name>,
    pub size: Size,
    pub disk_bytes: u64,
    pub setup: GuestSetup,
    /// The sandbox that it is a snapshot of.
    pub sandbox: Option<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Template {
    pub id: Name,
    pub owner: Owner,
    pub name: Option<String>,
    /// Each tag's version, and when it got that. A version goes with its last tag.
    pub tags: BTreeMap<String, (Version, SystemTime)>,
}

/// The version that a user's reference stands for.
pub(crate) struct Found {
    pub id: String,
    pub name: Option<String>,
    pub version: Version,
}

pub(crate) struct Catalog {
    vms: Arc<Vms>,
    records: Records<Template>,
    pending: Records<Name>,
    /// The operator's templates, by their names.
    shared: BTreeMap<String, Version>,
    own: Mutex<BTreeMap<Name, Template>>,
    /// Held during a change, so that the records are written in order.
    changing: tokio::sync::Mutex<()>,
}

/// Splits `NAME[:TAG]`. A name has no letter case.
pub(crate) fn split_tag(reference: &str) -> (String, Option<&str>) {
    let (name, tag) =
        reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)));
    (name.to_ascii_lowercase(), tag)
}

impl Template {
    /// A template without tags. One that has a name has the same id each time.
    pub fn new(owner: &Owner, name: Option<String>) -> Result<Self> {
        let id = match &name {
            Some(name) => {
                ids::check_name("a template's name", name)?;
                ids::derived_name("tpl", &[owner.0.as_bytes(), name.as_bytes()])?
            }
            None => ids::random_name("tpl")?,
        };
        Ok(Self { id, owner: owner.clone(), name, tags: BTreeMap::new() })
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.id.as_str() == name || self.name.as_deref() == Some(name)
    }

    fn snapshots(&self) -> impl Iterator<Item = &Name> {
        self.tags.values().map(|(version, _)| &version.snapshot)
    }

    fn uses(&self, snapshot: &Name) -> bool {
        self.snapshots().any(|it| it == snapshot)
    }
}

impl Catalog {
    pub async fn open(
        vms: Arc<Vms>,
        folder: &RecordFolder,
        shared: BTreeMap<String, Version>,
    ) -> Result<Arc<Self>> {
        let (records, all) = Records::<Template>::open(folder, "templates")?;
        let (pending, left) = Records::<Name>::open(folder, "pending")?;
        let own =
            Mutex::new(all.into_iter().map(|template| (template.id.clone(), template)).collect());
        let changing = Default::default();
        let catalog = Arc::new(Self { vms, records, pending, shared, own, changing });
        for name in left {
            let _ = catalog.remove_unless_used(&name).await.map_err(Error::report);
            let catalog = catalog.clone();
            tokio::spawn(async move {
                for _ in 0..LATE_REMOVALS {
                    sleep(LATE_REMOVAL_INTERVAL).await;
                    let _ = catalog.remove_unless_used(&name).await;
                }
                catalog.settle(&name).await;
            });
        }
        Ok(catalog)
    }

    pub fn list(&self, owner: &Owner) -> Vec<Template> {
        self.own.lock().values().filter(|it| it.owner == *owner).cloned().collect()
    }

    /// One of a key's own templates, by its id or its name.
    pub fn get(&self, owner: &Owner, name: &str) -> Result<Template> {
        let found =
            self.own.lock().values().find(|it| it.owner == *owner && it.is_called(name)).cloned();
        found.ok_or_else(|| Error::not_found(format!("template {name:?} of this key's")))
    }

    /// The image of the version that a template has got last.
    pub fn last_image(&self, template: &Name) -> Option<Name> {
        let own = self.own.lock();
        let built = own.get(template)?.tags.values().filter(|(version, _)| version.image.is_some());
        built.max_by_key(|(_, time)| time)?.0.image.clone()
    }

    pub fn is_shared(&self, name: &str) -> bool {
        self.shared.contains_key(name)
    }

    /// Finds `NAME[:TAG]`, where the tag may be a build's id. A key's own template hides the operator's.
    pub fn find(&self, owner: &Owner, reference: &str) -> Result<Found> {
        let (name, tag) = split_tag(reference);
        let tag = tag.unwrap_or(DEFAULT_TAG);
        let found = match self.get(owner, &name) {
            Ok(Template { id, name, tags, .. }) => {
                let tagged =
                    tags.get(tag).or_else(|| tags.values().find(|it| it.0.build_id == tag));
                tagged.map(|(version, _)| Found {
                    id: id.to_string(),
                    name,
                    version: version.clone(),
                })
            }
            Err(_) => {
                let version = self.shared.get(&name).filter(|_| tag == DEFAULT_TAG).cloned();
                version.map(|version| Found { id: name.clone(), name: Some(name), version })
            }
        };
        found.ok_or_else(|| {
            Error::not_found(format!(
                "template {reference:?}; build it, or give the gateway --template"
            ))
        })
    }

    /// Fails if `template` could not be given these tags.
    pub fn check_room(&self, template: &Template, tags: &[String]) -> Result<()> {
        tags.iter().try_for_each(|tag| ids::check_name("a tag", tag))?;
        let own = self.own.lock();
        let old = own.get(&template.id).unwrap_or(template);
        if old.tags.len() + tags.iter().filter(|&tag| !old.tags.contains_key(tag)).count()
            > MAX_TAGS
        {
            return Err(Error::too_many(MAX_TAGS, "tags on a template"));
        }
        let others = own.values().filter(|it| it.owner == template.owner && it.id != template.id);
        if others.count() >= MAX_TEMPLATES {
            Err(Error::too_many(MAX_TEMPLATES, "templates and snapshots"))
        } else {
            Ok(())
        }
    }

    /// Points `tags` of `template` to the version that `make` stores under the name that it is given.
    pub async fn add<F: Future<Output = Result<Version>>>(
        &self,
        template: Template,
        tags: &[String],
        make: impl FnOnce(Name) -> F,
    ) -> Result<()> {
        self.check_room(&template, tags)?;
        let name = ids::random_name("e2b-")?;
        self.pending.write(&name, &name).await?;
        let added = match make(name.clone()).await {
            Ok(version) => self.change(template, |it| self.set_tags(it, tags, &version)).await,
            Err(error) => Err(error),
        };
        self.settle(&name).await;
        added
    }

    /// Points `tags` to the version that `reference` stands for, and returns that version's id.
    pub async fn tag(&self, owner: &Owner, reference: &str, tags: &[String]) -> Result<String> {
        let mut build_id = String::new();
        self.change(self.get(owner, &split_tag(reference).0)?, |template| {
            let version = self.find(owner, reference)?.version;
            self.set_tags(template, tags, &version).map(|()| build_id = version.build_id)
        })
        .await?;
        Ok(build_id)
    }

    fn set_tags(&self, template: &mut Template, tags: &[String], version: &Version) -> Result<()> {
        self.check_room(template, tags)?;
        let tagged = |tag: &String| (tag.clone(), (version.clone(), SystemTime::now()));
        template.tags.extend(tags.iter().map(tagged));
        Ok(())
    }

    /// Removes these tags, or with `None` all. A template goes with its last tag.
    pub async fn untag(&self, owner: &Owner, name: &str, tags: Option<&[String]>) -> Result<()> {
        self.change(self.get(owner, name)?, |template| {
            if let Some(tag) =
                tags.into_iter().flatten().find(|&tag| !template.tags.contains_key(tag))
            {
                return Err(Error::not_found(format!("tag {tag:?}")));
            }
            template.tags.retain(|tag, _| tags.is_some_and(|tags| !tags.contains(tag)));
            Ok(())
        })
        .await
    }

    /// Edits the current form of `template`, records it, and removes the versions that have lost their tags.
    async fn change(
        &self,
        template: Template,
        edit: impl FnOnce(&mut Template) -> Result<()>,
    ) -> Result<()> {
        let changing = self.changing.lock().await;
        let old = self
            .own
            .lock()
            .get(&template.id)
            .cloned()
            .unwrap_or(Template { tags: BTreeMap::new(), ..template });
        let mut new = old.clone();
        edit(&mut new)?;
        let lost = BTreeSet::from_iter(old.snapshots().filter(|&it| !new.uses(it)));
        for name in &lost {
            self.pending.write(name, name).await?;
        }
        if new.tags.is_empty() {
            self.records.remove(&new.id)?;
            self.own.lock().remove(&new.id);
        } else {
            self.records.write(&new.id, &new).await?;
            self.own.lock().insert(new.id.clone(), new.clone());
        }
        drop(changing);
        for name in lost {
            self.settle(name).await;
        }
        Ok(())
    }

    /// Like `remove_unless_used`, after which the name is no longer pending. After a failure it still is.
    async fn settle(&self, name: &Name) {
        let settled = self.remove_unless_used(name).await.and_then(|()| self.pending.remove(name));
        let _ = settled.map_err(Error::report);
    }

    /// Removes what a pending name stands for, unless a template has it. Its sandboxes go on.
    async fn remove_unless_used(&self, name: &Name) -> Result<()> {
        let is_used = self.own.lock().values().any(|template| template.uses(name));
        if !is_used {
            // The VMs that build an image and prepare its snapshot have that name too.
            if_found(self.vms.client.stop_vm(name).await)?;
            if_found(self.vms.client.remove_snapshot(name, false).await)?;
            if_found(self.vms.client.remove_image(name, false).await)?;
        }
        Ok(())
    }
}

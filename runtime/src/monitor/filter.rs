//! The filters of `mvm ps` and `mvm events`. Each is `KEY=VALUE`.
//!
//! They combine as Docker's do. Filters with the same key are alternatives, and different keys must
//! all match. Labels are the exception: each one must match.

use std::collections::BTreeMap;

use mvm_api::{EventAction, EventSubject, HostEvent, Labels, Name, VmHealth, VmInfo, VmState};
use regex::RegexBuilder;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

const MAX_FILTERS: usize = 256;
/// The most memory that one compiled pattern may take.
const MAX_PATTERN_SIZE: usize = 256 << 10;

type Test<T> = Box<dyn Fn(&T) -> bool + Send + Sync>;

/// A group of alternatives for each key.
struct Filter<T>(BTreeMap<String, Vec<Test<T>>>);

/// Selects VMs.
pub struct VmFilter(Filter<VmInfo>);

/// Selects events.
pub struct EventFilter(Filter<HostEvent>);

impl<T> Filter<T> {
    /// `parse` turns a key and a value into a test, and the name of the test's group.
    fn new(
        filters: &[String],
        parse: impl Fn(&str, String) -> Result<(String, Test<T>), String>,
    ) -> Result<Self> {
        if filters.len() > MAX_FILTERS {
            return Err(Error::Invalid(format!("give at most {MAX_FILTERS} filters")));
        }
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for filter in filters {
            let parsed = match filter.split_once('=') {
                Some((key, value)) => parse(&key.trim().to_ascii_lowercase(), value.to_owned()),
                None => Err("write it as KEY=VALUE".to_owned()),
            };
            let (group, test) =
                parsed.map_err(|why| Error::Invalid(format!("bad filter {filter:?}: {why}")))?;
            groups.entry(group).or_default().push(test);
        }
        Ok(Self(groups))
    }

    fn matches(&self, item: &T) -> bool {
        self.0.values().all(|tests| tests.iter().any(|test| test(item)))
    }
}

fn in_group<T>(
    group: &str,
    test: impl Fn(&T) -> bool + Send + Sync + 'static,
) -> (String, Test<T>) {
    (group.to_owned(), Box::new(test))
}

impl VmFilter {
    pub fn new(filters: &[String]) -> Result<Self> {
        Filter::new(filters, Self::parse).map(Self)
    }

    pub fn matches(&self, vm: &VmInfo) -> bool {
        self.0.matches(vm)
    }

    fn parse(key: &str, value: String) -> Result<(String, Test<VmInfo>), String> {
        Ok(match key {
            "label" => {
                in_group(&format!("label={value}"), move |vm: &VmInfo| has(&vm.labels, &value))
            }
            "name" => {
                let pattern = RegexBuilder::new(&value).size_limit(MAX_PATTERN_SIZE).build();
                let pattern = pattern.map_err(|_| "it is no regular expression, or too large")?;
                in_group(key, move |vm: &VmInfo| pattern.is_match(vm.name.as_str()))
            }
            "state" | "status" => {
                let state: VmState = variant(&value)?;
                in_group("state", move |vm: &VmInfo| vm.state == state)
            }
            "health" => {
                let has_check = !value.eq_ignore_ascii_case("none");
                let health = has_check.then(|| variant::<VmHealth>(&value)).transpose();
                let health = health.map_err(|why| why + ", `none`")?;
                in_group(key, move |vm: &VmInfo| vm.health == health)
            }
            "image" | "ancestor" => in_group("image", move |vm: &VmInfo| is(&vm.image, &value)),
            "snapshot" => in_group(key, move |vm: &VmInfo| {
                vm.origin.as_ref().is_some_and(|origin| origin.snapshot.as_str() == value)
            }),
            _ => return Err("the keys are label, name, state, health, image and snapshot".into()),
        })
    }
}

impl EventFilter {
    pub fn new(filters: &[String]) -> Result<Self> {
        Filter::new(filters, Self::parse).map(Self)
    }

    pub(super) fn matches(&self, event: &HostEvent) -> bool {
        self.0.matches(event)
    }

    fn parse(key: &str, value: String) -> Result<(String, Test<HostEvent>), String> {
        let named = |subject: EventSubject, name: String| {
            in_group("name", move |it: &HostEvent| it.subject == subject && is(&it.name, &name))
        };
        Ok(match key {
            "label" => {
                in_group(&format!("label={value}"), move |it: &HostEvent| has(&it.labels, &value))
            }
            "type" => match variant(&value)? {
                EventSubject::Unknown => return Err("no event has that type".to_owned()),
                subject => in_group(key, move |it: &HostEvent| it.subject == subject),
            },
            "event" | "action" => match variant(&value)? {
                EventAction::Unknown => return Err("no event has that action".to_owned()),
                action => in_group("event", move |it: &HostEvent| it.action == action),
            },
            "vm" => named(EventSubject::Vm, value),
            "volume" => named(EventSubject::Volume, value),
            "image" | "snapshot" => {
                let attribute = key.to_owned();
                in_group(key, move |it: &HostEvent| it.attributes.get(&attribute) == Some(&value))
            }
            _ => {
                return Err(
                    "the keys are type, event, vm, volume, label, image and snapshot".into()
                );
            }
        })
    }
}

impl Default for EventFilter {
    fn default() -> Self {
        Self(Filter(BTreeMap::new()))
    }
}

/// Whether there is a label that fits `wanted`, which is `KEY` or `KEY=VALUE`.
fn has(labels: &Labels, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((key, value)) => labels.0.get(key).is_some_and(|own| own == value),
        None => labels.0.contains_key(wanted),
    }
}

fn is(name: &Option<Name>, wanted: &str) -> bool {
    name.as_ref().is_some_and(|name| name.as_str() == wanted)
}

/// Reads the name that the API has for a variant. The error lists the variants.
fn variant<T: DeserializeOwned>(name: &str) -> Result<T, String> {
    let name = name.trim().to_ascii_lowercase();
    serde_json::from_value(name.into()).map_err(|error| error.to_string())
}

//! `config.toml`: the defaults for what neither a flag nor the environment gives.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvm_runtime::{
    Error, HostSettings, MIN_CACHE_BYTES, MemoryLimits, Pager, PagingLimits, Result,
};
use mvm_store::{CacheServers, KeySource, StoreUrl, Stores, Tuning};
use mvm_wire::units::{parse_duration, parse_memory};
use serde::Deserialize;

use crate::Home;

const SPARE_VMMS: u32 = 2;
const MAX_SPARE_VMMS: u32 = 256;
/// How many times the host's memory the VMs' sizes may add up to. Clones share most of their memory, and touch little of the rest. If they do touch it, the
/// memory guard pauses them before the host runs out.
const OVERSUBSCRIPTION: f64 = 10.0;
const CGROUP: &str = "/sys/fs/cgroup/mvm";
const MAX_COLD_STARTS: usize = 32;
/// A shorter lease could run out before it is renewed.
const MIN_LEASE_TIME: Duration = Duration::from_secs(4);
const VOLUME_SAVE_INTERVAL: Duration = Duration::from_secs(300);
const MIN_VOLUME_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// The settings of `config.toml`, with the defaults for what it leaves out.
#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    /// The store, its key and its compression, for a caller who names none.
    pub store: StoreUrl,
    pub key: KeySource,
    pub compression: bool,
    pub host: HostSettings,
}

/// Reads the configuration for a request, and applies it to the components that keep a copy.
pub(crate) struct LiveConfig {
    pub home: Home,
    pub stores: Arc<Stores>,
    pub pager: Arc<Pager>,
}

impl LiveConfig {
    pub async fn reload(&self) -> Result<Config> {
        let config = Config::load(&self.home)?;
        self.stores.tune(&config.host.limits.tuning);
        self.pager.tune(&config.host.limits).await;
        Ok(config)
    }
}

/// The file as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    store: Option<String>,
    key: Option<String>,
    compression: Option<bool>,
    fault_timeout: Option<Amount>,
    spare_vmms: Option<u32>,
    host_memory: Option<Amount>,
    oversubscription: Option<f64>,
    confine: Option<bool>,
    cgroup: Option<PathBuf>,
    memory_budget: Option<Amount>,
    disk_cache_size: Option<Amount>,
    shared_cache: Option<Servers>,
    prime_shared_cache: Option<bool>,
    max_cold_starts: Option<usize>,
    lease_time: Option<Amount>,
    allow_unleased: Option<bool>,
    memory_guard: Option<bool>,
    volume_save_interval: Option<Amount>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a duration such as \"30s\", or a size such as \"2G\"")]
enum Amount {
    Number(f64),
    Text(String),
}

/// The list of cache servers. Unlike the error for a bare `Vec`, this type's error does not quote what
/// was written, which may hold a password.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list such as [\"cache1:6379\", ...]")]
enum Servers {
    List(Vec<String>),
}

/// Parses a size or a duration, if the file has it. An error starts with the setting's `name`.
fn amount<T>(
    name: &str,
    written: Option<Amount>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let parsed = written.map(|amount| match amount {
        Amount::Number(number) => parse(&number.to_string()),
        Amount::Text(text) => parse(&text),
    });
    parsed.transpose().map_err(|problem| format!("{name}: {problem}"))
}

fn parse_cache_size(text: &str) -> Result<u64, String> {
    Some(parse_memory(text)?)
        .filter(|&it| it >= MIN_CACHE_BYTES)
        .ok_or(format!("the least is {} MiB", MIN_CACHE_BYTES >> 20))
}

/// A parser for durations of `least` or more.
fn at_least(least: Duration) -> impl Fn(&str) -> Result<Duration, String> {
    move |text| {
        Some(parse_duration(text)?)
            .filter(|&it| it >= least)
            .ok_or(format!("the least is {least:?}"))
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
fn oversubscribe(bytes: u64, ratio: f64) -> Result<u64, &'static str> {
    let ratio = Some(ratio).filter(|&it| it > 0.0).ok_or("oversubscription: it must be above 0")?;
    Ok((bytes as f64 * ratio) as u64)
}

impl Config {
    /// Reads the file, which need not exist. That is done for each request, so a change needs no restart.
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.config_file();
        let text = match mvm_files::read_text(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => String::new(),
            other => other.map_err(Error::file("read", &path))?,
        };
        Self::parse(&text, path.parent().unwrap_or(&path), home, MemoryLimits::current)
            .map_err(|problem| Error::Invalid(format!("{}: {problem}", path.display())))
    }

    fn parse(
        text: &str,
        folder: &Path,
        home: &Home,
        memory_limits: impl FnOnce(Option<&Path>) -> MemoryLimits,
    ) -> Result<Self, String> {
        let written: ConfigFile = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        let store = match written.store {
            Some(url) => StoreUrl::parse_in(url.trim(), folder),
            None => home.default_store(),
        };
        let store = store.map_err(|error| error.to_string())?;
        let key = written.key.map(|key| KeySource::parse_in(key.trim(), folder)).transpose();
        let spare_vmms =
            Some(written.spare_vmms.unwrap_or(SPARE_VMMS)).filter(|&it| it <= MAX_SPARE_VMMS);
        let (servers, default) = (
            CacheServers::new(written.shared_cache.map_or(Vec::new(), |Servers::List(all)| all)),
            Tuning::default(),
        );
        let tuning = Tuning {
            disk_cache_bytes: amount("disk_cache_size", written.disk_cache_size, parse_cache_size)?
                .unwrap_or(default.disk_cache_bytes),
            shared_cache: servers.map_err(|problem| format!("shared_cache: {problem}"))?,
            primes_shared_cache: written.prime_shared_cache.unwrap_or(false),
            lease_time: amount("lease_time", written.lease_time, at_least(MIN_LEASE_TIME))?
                .unwrap_or(default.lease_time),
        };
        let confine = written.confine.unwrap_or(true);
        let cgroup = Some(written.cgroup.unwrap_or(CGROUP.into()))
            .filter(|path| path.is_absolute())
            .ok_or("cgroup: give an absolute path")?;
        let limits = memory_limits(confine.then_some(&cgroup));
        let host_memory = amount("host_memory", written.host_memory, parse_cache_size)?;
        let for_vms = host_memory.unwrap_or(limits.vmms);
        let memory_budget = amount("memory_budget", written.memory_budget, parse_cache_size)?
            .unwrap_or(for_vms.min(limits.daemon) / 2);
        let key = key.map_err(|error| error.to_string())?.unwrap_or_default();
        let host = HostSettings {
            fault_timeout: amount("fault_timeout", written.fault_timeout, parse_duration)?,
            spare_vmms: spare_vmms.ok_or(format!("spare_vmms: the limit is {MAX_SPARE_VMMS}"))?,
            guest_memory: oversubscribe(
                for_vms,
                written.oversubscription.unwrap_or(OVERSUBSCRIPTION),
            )?,
            host_memory,
            memory_guard: written.memory_guard.unwrap_or(true),
            vmm_cgroups: limits.vmm_cgroups,
            confine,
            allow_unleased: written.allow_unleased.unwrap_or(false),
            volume_save_interval: amount(
                "volume_save_interval",
                written.volume_save_interval,
                at_least(MIN_VOLUME_SAVE_INTERVAL),
            )?
            .unwrap_or(VOLUME_SAVE_INTERVAL),
            cgroup,
            limits: PagingLimits {
                tuning,
                memory_budget,
                max_cold_starts: Some(written.max_cold_starts.unwrap_or(MAX_COLD_STARTS))
                    .filter(|&it| it > 0)
                    .ok_or("max_cold_starts: the least is 1")?,
            },
        };
        Ok(Self { store, key, compression: written.compression.unwrap_or(true), host })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        let limits = MemoryLimits { daemon: 4 << 30, vmms: 64 << 30, vmm_cgroups: Vec::new() };
        Config::parse(text, Path::new("/home"), &Home::at(Path::new("/home")), |_| limits)
    }

    #[test]
    fn each_budget_follows_the_limit_of_the_processes_that_spend_it() {
        let gib = |text| {
            let config = parse(text).unwrap().host;
            [config.guest_memory, config.limits.memory_budget].map(|bytes| bytes >> 30)
        };
        let cases = ["", "host_memory = '32G'", "host_memory = '2G'"];
        assert_eq!(cases.map(gib), [[640, 2], [320, 2], [20, 1]]);
    }

    #[test]
    fn every_spelling_of_a_file_gives_the_same_settings() {
        let mut expected = parse("").unwrap();
        expected.store = StoreUrl::Dir("/home/snapshots".into());
        expected.host.fault_timeout = Some(Duration::from_secs(120));
        for text in [
            "store = \"snapshots\"\nfault_timeout = \"2m\"\n",
            "\u{feff}store = './snapshots/'\r\n\r\nfault_timeout = 120",
            "# note\nfault_timeout = \"2 MIN\"\nstore = \"file:///home/snapshots\"",
        ] {
            assert_eq!(parse(text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_place() {
        assert!(parse("\nstor = 'x'").unwrap_err().starts_with("line 2: unknown field `stor`"));
        assert!(parse("fault_timeout = 'soon'").unwrap_err().starts_with("fault_timeout: "));
        for line in [
            "memory_budget = 15",
            "disk_cache_size = '1x'",
            "lease_time = 3",
            "volume_save_interval = '10ms'",
            "host_memory = 'lots'",
            "oversubscription = 0",
            "oversubscription = nan",
            "cgroup = 'mvm'",
            "shared_cache = ['a:1']",
        ] {
            assert!(
                parse(line).unwrap_err().starts_with(line.split(' ').next().unwrap()),
                "{line}"
            );
        }
        assert!(parse("spare_vmms = 257").unwrap_err().starts_with("spare_vmms: "));
        assert!(parse("fault_timeout = 0").unwrap_err().starts_with("fault_timeout: "));
    }

    #[test]
    fn no_error_quotes_a_password() {
        for value in ["'redis://:hunter2@a:1'", "['redis://:hunter2@a:1']"] {
            assert!(!parse(&format!("shared_cache = {value}")).unwrap_err().contains("hunter2"));
        }
    }
}

//! `config.toml`: the defaults for what neither a flag nor the environment gives.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use mvm_store::StoreUrl;
use mvm_wire::units::parse_duration;
use serde::Deserialize;

use crate::Home;
use crate::error::{Error, Result};

const MAX_SIZE: u64 = 1 << 20;
const FAULT_TIMEOUT: Duration = Duration::from_secs(60);
const SPARE_VMMS: u32 = 2;
const MAX_SPARE_VMMS: u32 = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    pub store: StoreUrl,
    /// How long a restored VM may wait for one page before it is stopped.
    pub fault_timeout: Duration,
    /// How many VMM processes are kept ready for each kind of machine in use.
    pub spare_vmms: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    store: Option<String>,
    fault_timeout: Option<WrittenDuration>,
    spare_vmms: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "fault_timeout takes a duration such as \"30s\"")]
enum WrittenDuration {
    Seconds(f64),
    Text(String),
}

impl Config {
    /// The file is read for each request, so a change needs no restart.
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.config_file();
        let mut text = String::new();
        match File::open(&path).and_then(|file| file.take(MAX_SIZE + 1).read_to_string(&mut text)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => drop(other.map_err(Error::file("read", &path))?),
        }
        Self::parse(&text, path.parent().unwrap_or(&path), home)
            .map_err(|problem| Error::Invalid(format!("{}: {problem}", path.display())))
    }

    fn parse(text: &str, folder: &Path, home: &Home) -> Result<Self, String> {
        if text.len() as u64 > MAX_SIZE {
            return Err("it is larger than the limit of 1 MiB".to_owned());
        }
        let written: Written = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        let store = match written.store {
            Some(url) => StoreUrl::parse_in(url.trim(), folder),
            None => home.default_store(),
        };
        let store = store.map_err(|error| error.to_string())?;
        let fault_timeout = match written.fault_timeout {
            Some(WrittenDuration::Seconds(seconds)) => parse_duration(&seconds.to_string()),
            Some(WrittenDuration::Text(text)) => parse_duration(&text),
            None => Ok(FAULT_TIMEOUT),
        };
        let fault_timeout = fault_timeout.map_err(|problem| format!("fault_timeout: {problem}"))?;
        match written.spare_vmms.unwrap_or(SPARE_VMMS) {
            spare_vmms @ ..=MAX_SPARE_VMMS => Ok(Self { store, fault_timeout, spare_vmms }),
            _ => Err(format!("spare_vmms: the limit is {MAX_SPARE_VMMS}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, Path::new("/home"), &Home::at(Path::new("/home")))
    }

    #[test]
    fn every_spelling_of_a_file_gives_the_same_settings() {
        let expected = Config {
            store: StoreUrl::Dir("/home/snapshots".into()),
            fault_timeout: Duration::from_secs(120),
            spare_vmms: SPARE_VMMS,
        };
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
        assert!(parse("spare_vmms = 257").unwrap_err().starts_with("spare_vmms: "));
        assert!(parse("fault_timeout = 0").unwrap_err().starts_with("fault_timeout: "));
    }
}

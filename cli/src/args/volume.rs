//! The arguments of `mvm volume`, and the value of `-v`.

use std::path::PathBuf;

use clap::Subcommand;
use mvm_api::{Name, VolumeMount};
use mvm_wire::units::parse_memory;

#[derive(Subcommand)]
pub enum Volume {
    /// Make an empty volume in the store
    Create {
        name: Name,
        /// From 16M to 256G; only what is written takes space [default: 10G]
        #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
        size: Option<u64>,
    },
    /// List the volumes
    #[command(alias = "ls")]
    List,
    /// Show one volume, and who writes to it
    Inspect { volume: Name },
    /// Remove volumes that no VM writes to
    Rm {
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<Name>,
        /// Remove them even if your key does not open them
        #[arg(long)]
        force: bool,
    },
    /// Take a volume from a host that is gone, without the writes that it has not saved
    Unlock { volume: Name },
}

/// The parsed value of `-v`.
#[derive(Clone, Debug, PartialEq)]
pub enum VolumeFlag {
    Volume(VolumeMount),
    /// A read-only copy of a folder on the host.
    Folder {
        source: PathBuf,
        path: PathBuf,
    },
}

/// As in Docker, the source is a folder if it starts with a dot or holds a slash.
pub fn parse_volume(text: &str) -> Result<VolumeFlag, String> {
    let (rest, read_only) = match text.rsplit_once(':') {
        Some((rest, mode)) if mode.eq_ignore_ascii_case("ro") => (rest, true),
        Some((rest, mode)) if mode.eq_ignore_ascii_case("rw") => (rest, false),
        _ => (text, false),
    };
    let parts = rest.rsplit_once(':').filter(|(source, _)| !source.is_empty());
    let (source, path) = parts.ok_or("write it like data:/var/lib/data or ./site:/srv:ro")?;
    if !path.starts_with('/') {
        return Err(format!(
            "the guest's path {path:?} must be absolute, as in data:/var/lib/data"
        ));
    }
    if !(source.starts_with('.') || source.contains('/')) {
        let name = source.parse::<Name>().map_err(|problem| problem.to_string())?;
        Ok(VolumeFlag::Volume(VolumeMount { name, path: path.into(), read_only }))
    } else if read_only {
        Ok(VolumeFlag::Folder { source: source.into(), path: path.into() })
    } else {
        Err("a VM gets a copy of a folder, and its writes would not reach the host; add :ro, or use a \
             volume and `mvm cp`"
            .to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_a_volume_unless_it_looks_like_a_path() {
        let volume = |read_only| {
            VolumeFlag::Volume(VolumeMount {
                name: "db".parse().unwrap(),
                path: "/d".into(),
                read_only,
            })
        };
        let folder = |source: &str| VolumeFlag::Folder { source: source.into(), path: "/d".into() };
        for (text, expected) in [
            ("db:/d", volume(false)),
            ("db:/d:rw", volume(false)),
            ("db:/d:RO", volume(true)),
            (".:/d:ro", folder(".")),
            ("/a:b/c:/d:ro", folder("/a:b/c")),
        ] {
            assert_eq!(parse_volume(text), Ok(expected), "{text}");
        }
        for text in ["/d", "db", "db:d", ":/d", "./site:/d", "a b:/d", "db:/d:z"] {
            assert!(parse_volume(text).is_err(), "{text}");
        }
    }
}

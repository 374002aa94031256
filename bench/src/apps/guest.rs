//! Builds an application's guest: an initramfs with BusyBox, the scripts in `fixtures/apps`, and
//! this machine's copy of the application.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::BufWriter;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mvm_linux::Initramfs;
use tempfile::NamedTempFile;

use super::args::App;
use super::installed::Installed;
use crate::programs::within_root;

const INIT: &str = include_str!("../../../fixtures/apps/init.sh");
const SCRIPTS: [(&str, &str); 3] = [
    ("python.py", include_str!("../../../fixtures/apps/python.py")),
    ("node.cjs", include_str!("../../../fixtures/apps/node.cjs")),
    ("redis.lua", include_str!("../../../fixtures/apps/redis.lua")),
];

/// An application's initramfs.
pub struct AppGuest {
    pub app: App,
    pub initrd: PathBuf,
    /// The version of the application that the initramfs holds.
    pub version: String,
}

impl AppGuest {
    /// Returns the guest that an earlier run built in `folder` from the same scripts.
    pub fn find(app: App, folder: &Path) -> Option<Self> {
        let initrd = initrd_path(app, folder);
        let version = fs::read_to_string(initrd.with_extension("version")).ok()?;
        initrd.is_file().then_some(Self { app, initrd, version })
    }

    /// Builds the guest in `folder`.
    pub fn build(app: App, installed: Installed, folder: &Path) -> Result<Self> {
        let archive = archive(app, &installed)?;
        let (initrd, version) = (initrd_path(app, folder), installed.program.version);
        let write = || -> Result<()> {
            fs::create_dir_all(folder)?;
            fs::write(initrd.with_extension("version"), &version)?;
            // The initramfs gets its name last, and only once it is whole.
            let whole = NamedTempFile::new_in(folder)?;
            archive.write_to(BufWriter::new(whole.as_file()))?;
            Ok(whole.into_temp_path().persist(&initrd)?)
        };
        write().with_context(|| format!("cannot write {}", initrd.display()))?;
        Ok(Self { app, initrd, version })
    }

    /// Returns a pattern that only the guest's right answer matches.
    pub fn answer(&self) -> &'static str {
        match self.app {
            App::Python | App::Node => r"^OK 332833500\b",
            App::Redis => r"^\+OK 40000 bytes from 52429 keys",
        }
    }
}

fn initrd_path(app: App, folder: &Path) -> PathBuf {
    let mut key = DefaultHasher::new();
    (INIT, SCRIPTS).hash(&mut key);
    folder.join(format!("{}-{:016x}.cpio", app.name(), key.finish()))
}

fn archive(app: App, installed: &Installed) -> Result<Initramfs> {
    let Installed { program, modules, settings } = installed;
    let mut archive = Initramfs::with_busybox(INIT)?;
    for (name, text) in SCRIPTS {
        archive.add(name, text.into());
    }
    archive.add("settings/app", app.name().into());
    archive.add("settings/program", program.executable.as_os_str().as_bytes().into());
    for (name, value) in settings {
        archive.add(&format!("settings/{name}"), value.as_bytes().into());
    }
    let files = program.files.iter().map(|path| (path, path));
    for (from, to) in files.chain(modules.iter().map(|(from, to)| (from, to))) {
        let bytes = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        let to = within_root(to);
        archive
            .add(to.to_str().with_context(|| format!("{} is not UTF-8", from.display()))?, bytes);
    }
    Ok(archive)
}

//! Finds the distribution's kernel package, whether installed or only unpacked, and reads its
//! modules.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::Error;
use crate::compression::decompress;

/// A kernel package: the kernel's file, and the folder of its modules.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The kernel's release, as `uname -r` prints it.
    pub release: String,
    /// A bzImage.
    pub image: PathBuf,
    modules: PathBuf,
}

/// A kernel module, read into memory.
pub struct Module {
    pub name: String,
    /// The module's file, uncompressed so that any `insmod` takes it.
    pub bytes: Vec<u8>,
}

/// Where `mvm setup` puts what it installs for this user.
pub fn data_folder() -> Option<PathBuf> {
    let data = path_in("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
    Some(data?.join("mvm"))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Kernel {
    /// The newest kernel under `MVM_LINUX`, or else where `mvm setup` unpacks one, or else
    /// installed on this machine.
    pub fn find() -> Result<Self, Error> {
        let roots: Vec<PathBuf> = match path_in("MVM_LINUX") {
            Some(root) => vec![root],
            None => data_folder()
                .map(|data| data.join("linux"))
                .into_iter()
                .chain(["/".into()])
                .collect(),
        };
        roots.iter().find_map(|root| Self::newest_under(root)).ok_or_else(|| {
            let places: Vec<String> =
                roots.iter().map(|r| r.join("boot").display().to_string()).collect();
            Error::NoKernel(places.join(" or "))
        })
    }

    /// The package that a kernel file belongs to, if it lies in `boot/` and its modules are there.
    pub fn at(image: &Path) -> Option<Self> {
        let release = image.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned();
        let root = image.parent()?.parent()?;
        let folders = ["lib/modules", "usr/lib/modules"].map(|at| root.join(at).join(&release));
        let modules = folders.into_iter().find(|folder| folder.is_dir())?;
        File::open(image).ok().map(|_| Self { release, image: image.to_owned(), modules })
    }

    fn newest_under(root: &Path) -> Option<Self> {
        let kernel = |entry: fs::DirEntry| Self::at(&entry.path());
        let version = |kernel: &Self| -> Vec<u64> {
            kernel.release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
        };
        fs::read_dir(root.join("boot")).ok()?.flatten().filter_map(kernel).max_by_key(version)
    }

    /// The named modules and all that they depend on, in an order that loads. Those that are built
    /// in are left out.
    ///
    /// An unpacked package has no `modules.dep`, so this reads each module's own list.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<Module>, Error> {
        self.collect(names, true)
    }

    /// Like `modules`, for those among them that this kernel has. A name that ends in `*` stands for
    /// all that start with it.
    pub(crate) fn available_modules(&self, names: &[&str]) -> Result<Vec<Module>, Error> {
        self.collect(names, false)
    }

    /// Reads the named modules and their dependencies. Unless `all` is set, a name that the package
    /// lacks is skipped.
    fn collect(&self, names: &[&str], all: bool) -> Result<Vec<Module>, Error> {
        let mut files = BTreeMap::new();
        index(&self.modules, &mut files).map_err(Error::reading(&self.modules))?;
        let built_in = fs::read_to_string(self.modules.join("modules.builtin")).unwrap_or_default();
        let mut done = built_in.lines().filter_map(|line| module_name(Path::new(line))).collect();
        let mut modules = Vec::new();
        for &name in names {
            if let Some(start) = name.strip_suffix('*') {
                for name in files.keys().filter(|name| name.starts_with(start)) {
                    self.load(name, &files, &mut done, &mut modules)?;
                }
            } else if all || files.contains_key(name) {
                self.load(name, &files, &mut done, &mut modules)?;
            }
        }
        Ok(modules)
    }

    /// Appends a module to `modules` after its dependencies, unless it is in `done`.
    fn load(
        &self,
        name: &str,
        files: &BTreeMap<String, PathBuf>,
        done: &mut HashSet<String>,
        modules: &mut Vec<Module>,
    ) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if !done.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = files.get(&name) else {
            return Err(Error::NoModule { release: self.release.clone(), name });
        };
        let stored = fs::read(path).map_err(Error::reading(path))?;
        let bytes = decompress(&stored).map_err(Error::reading(path))?.unwrap_or(stored);
        let module = Module { name, bytes };
        for dependency in module.dependencies() {
            self.load(&dependency, files, done, modules)?;
        }
        modules.push(module);
        Ok(())
    }
}

/// Adds the path of every module below `folder` to `files`, by the module's name.
fn index(folder: &Path, files: &mut BTreeMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), files)?;
        } else if let Some(name) = module_name(&entry.path()) {
            files.insert(name, entry.path());
        }
    }
    Ok(())
}

fn module_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

impl Module {
    /// The names of the modules that this one depends on.
    pub(crate) fn dependencies(&self) -> impl Iterator<Item = String> {
        let list = self.info("depends=").next().unwrap_or_default();
        list.split(',').filter(|name| !name.is_empty()).map(|name| name.replace('-', "_"))
    }

    /// The other names by which the kernel asks for this module.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = &str> {
        self.info("alias=")
    }

    /// The values for one key in the `.modinfo` section, which is a list of `key=value` strings.
    fn info(&self, key: &'static str) -> impl Iterator<Item = &str> {
        let section = modinfo_section(&self.bytes).unwrap_or(&self.bytes);
        let strings = section.split(|&byte| byte == 0);
        strings.filter_map(|text| str::from_utf8(text.strip_prefix(key.as_bytes())?).ok())
    }
}

/// Finds `.modinfo` in a 64-bit ELF file. The section is not aligned, so in the file as a whole its
/// first string can run together with the bytes before it.
fn modinfo_section(elf: &[u8]) -> Option<&[u8]> {
    const SECTION_HEADER_LEN: usize = 64;
    let number = |bytes: &[u8], at: usize, len: usize| {
        Some(bytes.get(at..at + len)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    };
    let content = |header: &[u8]| elf.get(number(header, 24, 8)?..)?.get(..number(header, 32, 8)?);
    let headers = elf.get(number(elf, 40, 8)?..)?.chunks_exact(SECTION_HEADER_LEN);
    let mut headers = headers.take(number(elf, 60, 2)?);
    let names = content(headers.clone().nth(number(elf, 62, 2)?)?)?;
    let name = |header: &[u8]| names.get(number(header, 0, 4)?..);
    content(headers.find(|header| name(header).is_some_and(|it| it.starts_with(b".modinfo\0")))?)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn package(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, bytes) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        root
    }

    #[test]
    fn the_newest_kernel_that_has_modules_wins() {
        let root = package(&[
            ("boot/vmlinuz-6.9.0", b""),
            ("boot/vmlinuz-6.12.1", b""),
            ("boot/vmlinuz-7.0.0", b""),
            ("lib/modules/6.9.0/modules.builtin", b""),
            ("usr/lib/modules/6.12.1/modules.builtin", b""),
        ]);
        assert_eq!(Kernel::newest_under(root.path()).unwrap().release, "6.12.1");
    }

    #[test]
    fn modules_follow_their_dependencies_and_built_in_ones_are_left_out() {
        let packed = zstd::encode_all(&b"\0depends=kvm,virtio\0"[..], 1).unwrap();
        let root = package(&[
            ("boot/vmlinuz-6", b""),
            ("lib/modules/6/modules.builtin", b"kernel/virtio.ko\n"),
            ("lib/modules/6/kernel/a/kvm-amd.ko.zst", &packed),
            ("lib/modules/6/kernel/b/kvm.ko", b"\0depends=\0"),
        ]);
        let kernel = Kernel::newest_under(root.path()).unwrap();
        let modules = kernel.modules(&["kvm_amd", "kvm"]).unwrap();
        assert_eq!(modules.iter().map(|m| &m.name).collect::<Vec<_>>(), ["kvm", "kvm_amd"]);
        assert!(matches!(kernel.modules(&["9p"]), Err(Error::NoModule { .. })));
    }
}

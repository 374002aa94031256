//! Packs a build's context, without the files that `.dockerignore` names. Those never leave the host.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::{Error, Result};

/// The files that a build's steps can copy.
pub struct Context(Source);

enum Source {
    Folder(PathBuf, IgnoreRules),
    Files(Vec<ContextFile>),
}

/// A file of a context that is in no folder.
pub struct ContextFile {
    pub name: String,
    pub mode: u32,
    pub size: u64,
    pub content: Box<dyn Read + Send + Sync>,
}

impl Context {
    /// What `root` holds, less what the patterns in `ignore_file` name, if that exists.
    pub fn of_folder(root: PathBuf, ignore_file: &Path) -> Result<Self> {
        Ok(Self(Source::Folder(root, IgnoreRules::read(ignore_file)?)))
    }

    pub fn of_files(files: Vec<ContextFile>) -> Self {
        Self(Source::Files(files))
    }

    /// Appends the files to `tar`, under `prefix`.
    pub(crate) fn pack(self, prefix: &Path, tar: &mut tar::Builder<impl Write>) -> io::Result<()> {
        match self.0 {
            Source::Folder(root, rules) => pack_folder(&root, &rules, prefix, tar),
            Source::Files(files) => files.into_iter().try_for_each(|file| {
                let mut header = tar::Header::new_gnu();
                header.set_mode(file.mode);
                header.set_size(file.size);
                tar.append_data(&mut header, prefix.join(file.name), file.content)
            }),
        }
    }
}

impl ContextFile {
    pub fn new(name: String, mode: u32, bytes: Vec<u8>) -> Self {
        Self { name, mode, size: bytes.len() as u64, content: Box::new(io::Cursor::new(bytes)) }
    }
}

/// The lines of a `.dockerignore`. The last one that matches a path, or a folder above it, decides.
#[derive(Default)]
struct IgnoreRules(Vec<Pattern>);

struct Pattern {
    glob: GlobMatcher,
    /// Whether it starts with `!`, and so brings files back.
    is_exception: bool,
}

impl IgnoreRules {
    fn read(path: &Path) -> Result<Self> {
        match mvm_files::read_text(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            text => Self::parse(&text.map_err(Error::system(format!("read {}", path.display())))?)
                .map_err(|cause| Error::Invalid(format!("{}: {cause}", path.display()))),
        }
    }

    fn parse(text: &str) -> Result<Self, globset::Error> {
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let parse = |line: &str| {
            let parts = Path::new(line.strip_prefix('!').unwrap_or(line).trim()).components();
            let path =
                PathBuf::from_iter(parts.filter(|part| matches!(part, Component::Normal(_))));
            // Docker has no braces, and reads `**.go` as `**/*.go`.
            let glob = path
                .to_string_lossy()
                .replace('{', "\\{")
                .replace('}', "\\}")
                .replace("**.", "**/*.");
            let glob = GlobBuilder::new(&glob).literal_separator(true).build()?.compile_matcher();
            Ok(Pattern { glob, is_exception: line.starts_with('!') })
        };
        lines.filter(|line| !line.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }

    fn ignore(&self, path: &Path) -> bool {
        let matches = |pattern: &&Pattern| {
            path.ancestors().any(|it| !it.as_os_str().is_empty() && pattern.glob.is_match(it))
        };
        self.0.iter().rfind(matches).is_some_and(|pattern| !pattern.is_exception)
    }

    /// Whether an exception could match something in this ignored folder.
    fn may_keep_part_of(&self, folder: &Path) -> bool {
        self.0.iter().filter(|pattern| pattern.is_exception).any(|pattern| {
            let mut parts = pattern.glob.glob().glob().split('/');
            let is_literal = |part: &str| !part.contains(['*', '?', '[', '\\']);
            let differing = folder
                .iter()
                .map(|name| (name, parts.next()))
                .find(|(name, part)| *part != name.to_str());
            differing.is_none_or(|(_, part)| part.is_some_and(|part| !is_literal(part)))
        })
    }
}

/// Links stay links, and special files are left out.
fn pack_folder(
    root: &Path,
    rules: &IgnoreRules,
    prefix: &Path,
    tar: &mut tar::Builder<impl Write>,
) -> io::Result<()> {
    let named = |path: &Path| {
        let path = root.join(path);
        move |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
    };
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).map_err(named(&folder))? {
            let entry = entry?;
            let (path, kind) = (folder.join(entry.file_name()), entry.file_type()?);
            let is_ignored = rules.ignore(&path);
            if !is_ignored && (kind.is_dir() || kind.is_file() || kind.is_symlink()) {
                tar.append_path_with_name(entry.path(), prefix.join(&path))
                    .map_err(named(&path))?;
            }
            if kind.is_dir() && (!is_ignored || rules.may_keep_part_of(&path)) {
                folders.push(path);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patterns_mean_what_they_do_to_docker() {
        let root = tempfile::tempdir().unwrap();
        for file in [
            ".env",
            "a.md",
            "README.md",
            "src/a.md",
            "src/x.pyc",
            "target/big",
            "target/keep/app",
            "{a}",
        ] {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), "").unwrap();
        }
        let text = "# note\r\n/.env \r\n*.md\r\n! README.md\r\n**/*.pyc\r\n./target/\r\n!target/keep/app\r\n{a}\r\n";
        let (rules, mut tar) = (IgnoreRules::parse(text).unwrap(), tar::Builder::new(Vec::new()));
        pack_folder(root.path(), &rules, Path::new("c"), &mut tar).unwrap();
        let mut archive = tar::Archive::new(io::Cursor::new(tar.into_inner().unwrap()));
        let mut names = Vec::from_iter(
            archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().into_owned()),
        );
        names.sort();
        assert_eq!(
            names,
            ["c/README.md", "c/src", "c/src/a.md", "c/target/keep/app"].map(PathBuf::from)
        );
        assert!(!rules.may_keep_part_of(Path::new("node_modules")));
    }
}

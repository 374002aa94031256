//! A file system that a test can fill, without root and without a mount that others see.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::Host;

/// A tmpfs of 8 MiB. It is mounted in a child's namespace, and reached through that child's root.
pub struct SmallDisk {
    pub path: PathBuf,
    namespace_owner: Child,
}

impl SmallDisk {
    pub fn new(host: &Host) -> Self {
        let folder = host.path("disk");
        fs::create_dir(&folder).unwrap();
        let mut namespace_owner = Command::new("unshare")
            .args([
                "-Urm",
                "sh",
                "-c",
                r#"mount -t tmpfs -o size=8m disk "$0" && echo && read -r _"#,
            ])
            .arg(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        namespace_owner.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Self {
            path: format!("/proc/{}/root{}", namespace_owner.id(), folder.display()).into(),
            namespace_owner,
        }
    }

    /// Fills the file system, and returns the file that takes up the space.
    pub fn fill(&self) -> File {
        let mut filler = File::create(self.path.join("filler")).unwrap();
        while filler.write_all(&[1; 4096]).is_ok() {}
        filler
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // This closes the child's input, at which it ends.
        self.namespace_owner.wait().unwrap();
    }
}

//! The guest's users and groups, from its files. A static program cannot ask the image's libc.

use std::fs;
use std::path::PathBuf;

use crate::error::{Code, Result};

pub(crate) const PASSWD: &str = "/etc/passwd";
pub(crate) const GROUP: &str = "/etc/group";

/// The lines of `/etc/passwd` or `/etc/group`, in both of which the third field is an id.
pub(crate) struct Database(String);

impl Database {
    pub fn read(path: &str) -> Self {
        Self(String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned())
    }

    fn entries(&self) -> impl Iterator<Item = (u32, Vec<&str>)> {
        let lines = self.0.lines().map(|line| Vec::from_iter(line.split(':')));
        lines
            .filter(|fields| fields.len() >= 4)
            .filter_map(|fields| Some((fields[2].parse().ok()?, fields)))
    }

    /// The entry with this name, or else with this id.
    fn find(&self, wanted: &str) -> Option<(u32, Vec<&str>)> {
        let by_id = || self.entries().find(|(id, _)| wanted.parse() == Ok(*id));
        self.entries().find(|(_, fields)| fields[0] == wanted).or_else(by_id)
    }

    pub fn id_of(&self, name: &str) -> Option<u32> {
        Some(self.find(name)?.0)
    }

    /// An id without a name is shown as a number.
    pub fn name_of(&self, id: u32) -> String {
        self.entries()
            .find(|entry| entry.0 == id)
            .map_or(id.to_string(), |entry| entry.1[0].to_owned())
    }
}

#[derive(Clone)]
pub(crate) struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

impl User {
    pub fn find(name: &str) -> Result<Self> {
        let passwd = Database::read(PASSWD);
        let user = passwd.find(name).and_then(|(uid, fields)| {
            let home = fields.get(5).filter(|home| !home.is_empty()).unwrap_or(&"/");
            Some(Self {
                name: fields[0].to_owned(),
                uid,
                gid: fields[3].parse().ok()?,
                home: home.into(),
            })
        });
        user.ok_or_else(|| Code::Unauthenticated.error(format!("invalid username: '{name}'")))
    }

    /// All its groups, with its own first.
    pub fn groups(&self) -> Vec<u32> {
        let groups = Database::read(GROUP);
        let others =
            groups.entries().filter(|(_, fields)| fields[3].split(',').any(|it| it == self.name));
        [self.gid].into_iter().chain(others.map(|(id, _)| id)).collect()
    }
}

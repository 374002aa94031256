//! Looks up users and groups in the image's `/etc/passwd` and `/etc/group`. The agent is linked
//! statically, so it cannot use the image's libc for that.

use std::io;

/// The credentials and the home folder that a command runs with.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct User {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups, which do not include `gid`.
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Resolves `USER[:GROUP]`, where each part is a name or a number. An empty user means root.
    pub fn find(spec: &str) -> io::Result<Self> {
        let read =
            |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self::parse(spec, &read("/etc/passwd"), &read("/etc/group")).map_err(io::Error::other)
    }

    fn parse(spec: &str, passwd: &str, group: &str) -> Result<Self, String> {
        let (user, wanted_group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let (users, groups) = (records(passwd), records(group));
        let entry = users.iter().find(|fields| fields[0] == user || fields[2] == user);
        let uid = entry.map_or(user, |fields| fields[2]).parse().ok();
        let uid = uid.or((user == "root").then_some(0));
        let uid = uid.ok_or_else(|| format!("the image has no user {user:?}"))?;
        let home = entry.and_then(|fields| fields.get(5)).filter(|home| !home.is_empty());
        let home = home.map_or(if uid == 0 { "/root" } else { "/" }, |home| home).to_owned();
        if !wanted_group.is_empty() {
            let entry = groups.iter().find(|fields| fields[0] == wanted_group);
            let gid = entry.map_or(wanted_group, |fields| fields[2]).parse();
            let gid = gid.map_err(|_| format!("the image has no group {wanted_group:?}"))?;
            return Ok(Self { uid, gid, groups: Vec::new(), home });
        }
        let gid = entry.and_then(|fields| fields[3].parse().ok()).unwrap_or(0);
        let is_member =
            |members: &str| entry.is_some_and(|own| members.split(',').any(|m| m == own[0]));
        let groups = groups.iter().filter(|fields| is_member(fields[3]));
        Ok(Self {
            uid,
            gid,
            groups: groups.filter_map(|fields| fields[2].parse().ok()).collect(),
            home,
        })
    }
}

/// Splits a passwd or group file into the fields of each line, skipping comments and short lines.
fn records(file: &str) -> Vec<Vec<&str>> {
    let lines = file.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines
        .map(|line| Vec::from_iter(line.trim().split(':')))
        .filter(|fields| fields.len() >= 4)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<(u32, u32, Vec<u32>, String), String> {
        let passwd = "\u{feff}app:x:1000:100::/home/app:/bin/sh\r\n# note\r\nshort:x\r\n";
        let user = User::parse(spec, passwd, "users:x:100:\r\nvideo:x:44:other,app\r\n")?;
        Ok((user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn names_and_numbers_mean_what_they_do_to_a_container_runtime() {
        for (spec, uid, gid, groups, home) in [
            ("app", 1000, 100, &[44][..], "/home/app"),
            ("1000", 1000, 100, &[44], "/home/app"),
            ("app:video", 1000, 44, &[], "/home/app"),
            ("70000:7", 70000, 7, &[], "/"),
            ("root", 0, 0, &[], "/root"),
            ("", 0, 0, &[], "/root"),
        ] {
            assert_eq!(find(spec), Ok((uid, gid, groups.to_vec(), home.to_owned())), "{spec}");
        }
        assert_eq!(find("short").unwrap_err(), "the image has no user \"short\"");
        assert_eq!(find("app:nogroup").unwrap_err(), "the image has no group \"nogroup\"");
    }
}

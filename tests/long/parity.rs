//! One program describes its container under runc with Docker's settings, and under mvm. Both run on
//! the lab's kernel. `docs/reference/guests.md` must list exactly the differences.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use regex::Regex;
use serde_json::{Value, json};

use crate::support::*;

const GUIDE: &str = include_str!("../../docs/reference/guests.md");
/// What Docker gives runc by default. The seccomp profile stands in for Docker's far longer one.
const RUNC_CONFIG: &str = include_str!("../../fixtures/parity/config.json");
const DOCKER_HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n\
    fe00::0 ip6-localnet\nff00::0 ip6-mcastprefix\nff02::1 ip6-allnodes\nff02::2 ip6-allrouters\n\
    172.17.0.2 vm\n";

type Facts = BTreeMap<String, String>;

fn parse(output: &str) -> Facts {
    assert_has(output, "opens a terminal");
    let facts = output.lines().filter_map(|line| line.split_once(" ="));
    facts.map(|(key, value)| (key.to_owned(), value.trim().to_owned())).collect()
}

fn make_root(host: &Host, program: &str, folder: &str) {
    let at = |path: &str| host.path(folder).join(path);
    fs::create_dir_all(at("etc")).unwrap();
    fs::copy(program, at("describe")).unwrap();
    fs::write(at("etc/passwd"), "root:x:0:0::/root:\napp:x:1000:100::/home/app:\n").unwrap();
    fs::write(at("etc/group"), "users:x:100:\nvideo:x:44:app\n").unwrap();
}

/// Makes a bundle with the files that Docker adds before it calls runc.
fn make_bundle(host: &Host, program: &str) {
    make_root(host, program, "root");
    symlink("/proc/mounts", host.path("root/etc/mtab")).unwrap();
    fs::write(host.path("root/.dockerenv"), "").unwrap();
    fs::set_permissions(host.path("root/.dockerenv"), Permissions::from_mode(0o755)).unwrap();
    for (name, text) in [("hostname", "vm\n"), ("hosts", DOCKER_HOSTS), ("resolv.conf", "")] {
        fs::write(host.path(name), text).unwrap();
    }
}

fn under_runc(host: &Host, user: Value) -> Facts {
    let mut config: Value = serde_json::from_str(RUNC_CONFIG).unwrap();
    let process = &mut config["process"];
    for set in ["effective", "permitted"].into_iter().filter(|_| user["uid"] == 0) {
        process["capabilities"][set] = process["capabilities"]["bounding"].clone();
    }
    process["user"] = user;
    fs::write(host.path("config.json"), config.to_string()).unwrap();
    // Detached, as under Docker, the container gets these very streams, and holds them until it ends.
    let script = "runc --root state run --detach parity < /dev/null";
    let output = run(Command::new("sh").args(["-c", script]).current_dir(host.path("")));
    run(Command::new("runc")
        .args(["--root", "state", "delete", "--force", "parity"])
        .current_dir(host.path("")));
    let mut facts = parse(&output);
    // Rust starts runc with two of glibc's signals ignored. Docker ignores none.
    facts.insert("SigIgn".to_owned(), "0".repeat(16));
    facts
}

fn under_mvm(host: &Host, image: &str, user: &str) -> Facts {
    host.run_image(&format!("./{image} --name vm -u {user} -- /describe"));
    assert_eq!(host.ok("wait vm"), "0\n");
    let output = host.ok("logs vm");
    host.ok("stop vm");
    parse(&output)
}

/// Each fact that differs, after `+` if only mvm has it, `-` if only runc has it, and else `~`.
fn differences(runc: &Facts, mvm: &Facts) -> BTreeSet<String> {
    let keys = runc.keys().chain(mvm.keys()).filter(|&key| runc.get(key) != mvm.get(key));
    let describe = |key: &String| match (runc.get(key), mvm.get(key)) {
        (Some(runc), Some(mvm)) => {
            println!("{key}: {runc:?} under runc, {mvm:?} under mvm");
            format!("~{key}")
        }
        (Some(_), None) => format!("-{key}"),
        (None, _) => format!("+{key}"),
    };
    keys.map(describe).collect()
}

/// The patterns in the guide's table. Each row has its own in a comment, and a `*` is any text.
fn documented() -> Vec<Regex> {
    let comments =
        GUIDE.split("<!-- parity: ").skip(1).map(|rest| rest.split_once(" -->").unwrap().0);
    let pattern =
        |text| Regex::new(&format!("^{}$", regex::escape(text).replace(r"\*", ".*"))).unwrap();
    comments.flat_map(|comment| comment.split(", ")).map(pattern).collect()
}

#[test]
fn a_program_sees_what_it_sees_under_runc_except_for_the_documented_differences() {
    let program = describe();
    in_lab(|| {
        let host = Host::for_images();
        make_root(&host, &program, "image");
        make_bundle(&host, &program);
        // `docker export` writes a container's files with Docker's additions and mount points.
        let export = "cp -a root export; cd export; mkdir -p dev/pts dev/shm proc sys; \
                      touch dev/console etc/hostname etc/hosts etc/resolv.conf; tar -cf ../export.tar .dockerenv *";
        run(Command::new("sh").args(["-ec", export]).current_dir(host.path("")));
        let mut found = BTreeSet::new();
        for (image, name, user) in [
            ("image", "root", json!({"uid": 0, "gid": 0, "additionalGids": [0]})),
            ("export.tar", "app", json!({"uid": 1000, "gid": 100, "additionalGids": [100, 44]})),
        ] {
            found.extend(differences(&under_runc(&host, user), &under_mvm(&host, image, name)));
        }
        let mut documented = documented();
        let mut undocumented = found.clone();
        undocumented.retain(|fact| !documented.iter().any(|pattern| pattern.is_match(fact)));
        documented.retain(|pattern| !found.iter().any(|fact| pattern.is_match(fact)));
        assert!(
            undocumented.is_empty() && documented.is_empty(),
            "the guide lacks {undocumented:?}, and wrongly has {documented:?}"
        );
    });
}

//! What is kept of each file, whoever runs the import.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{XattrFlags, setxattr};
use tar::EntryType::{Block, Char, Fifo};

use super::support::*;

/// `cap_net_raw+ep`, and the permitted bits 1 and 3, which make a newline.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, b'\n', 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

fn list(fixture: &Fixture, entries: impl IntoIterator<Item = Entry>) -> Listing {
    fixture.list(&fixture.import(fixture.layout("oci", &[tar(entries)], Compression::Gzip)))
}

#[test]
fn setuid_large_owners_capabilities_and_mode_0000_need_no_root() {
    let fixture = Fixture::new();
    let listing = list(
        &fixture,
        [
            folder("./").mode(0o711).owner(1, 2),
            file("su", "1").mode(0o6755),
            file("owned", "2").owner(70_000, 70_001),
            file("widest", "3").pax("uid", "4294967294").pax("gid", "3000000000"),
            file("ping", "4").xattr("security.capability", CAPABILITY),
            folder("closed").mode(0),
            file("closed/shadow", "secret").mode(0),
        ],
    );
    assert_eq!((listing[""].mode, listing[""].owner), (0o40711, (1, 2)));
    assert_eq!(listing["su"].mode, 0o106_755);
    assert_eq!(listing["owned"].owner, (70_000, 70_001));
    assert_eq!(listing["widest"].owner, (4_294_967_294, 3_000_000_000));
    assert_eq!(listing["ping"].xattrs["security.capability"], CAPABILITY);
    assert_eq!((listing["closed"].mode, listing["closed/shadow"].mode), (0o40000, 0o100_000));
    assert_eq!(listing["closed/shadow"].content, b"secret");

    let dump = fixture.shell("dump.erofs --path=/owned disk");
    assert!(dump.contains("Uid: 70000") && dump.contains("Gid: 70001"), "{dump}");
}

#[test]
fn extended_attributes_are_kept_but_for_the_overlays_and_selinuxs() {
    let kept = [
        ("security.ima", vec![0, 1, 2]),
        ("system.posix_acl_access", vec![2, 0, 0, 0, 1, 0, 7, 0, 255, 255, 255, 255]),
        ("system.posix_acl_default", vec![2, 0, 0, 0, 1, 0, 5, 0, 255, 255, 255, 255]),
        ("trusted.note", b"a=b\n".to_vec()),
        ("user.empty", Vec::new()),
        ("user.large", noise("value", 9000)),
    ];
    let dropped = ["trusted.overlay.opaque", "security.selinux", "com.apple.quarantine"];
    let entry = kept.iter().fold(folder("d"), |entry, (name, value)| entry.xattr(name, value));
    let entry = dropped.iter().fold(entry, |entry, name| entry.xattr(name, "y"));
    let small = symlink("d/link", "target").xattr("trusted.x", "odd");
    let listing = list(&Fixture::new(), [entry, small, file("after", "1")]);
    assert_eq!(listing["d"].xattrs, kept.map(|(name, value)| (name.to_owned(), value)).into());
    assert_eq!(listing["d/link"].xattrs["trusted.x"], b"odd");
    assert_eq!(listing["d/link"].content, b"target");
    assert!(listing["after"].xattrs.is_empty());
}

#[test]
fn device_nodes_and_fifos_are_kept() {
    let listing = list(
        &Fixture::new(),
        [
            special("null", Char, (1, 3)).mode(0o666),
            special("disk", Block, (4095, 0xf_ffff)).mode(0o660).owner(0, 6),
            special("pipe", Fifo, (0, 0)),
            hard_link("same", "null"),
        ],
    );
    let node = |name: &str| (listing[name].mode, listing[name].device, listing[name].links);
    assert_eq!(node("null"), (0o20666, (1, 3), 2));
    assert_eq!(node("disk"), (0o60660, (4095, 0xf_ffff), 1));
    assert_eq!(node("pipe"), (0o10644, (0, 0), 1));
}

#[test]
fn times_are_kept_to_the_nanosecond() {
    let at = |time: &str| file(time, "").pax("mtime", time);
    let entries = [at("5000000000.123456789"), at("-1.25"), file("implied/plain", "")];
    let listing = list(&Fixture::new(), entries);
    let times = ["5000000000.123456789", "-1.25", "implied/plain", "implied"];
    assert_eq!(
        times.map(|name| listing[name].mtime),
        [(5_000_000_000, 123_456_789), (-2, 750_000_000), (MTIME, 0), (0, 0)]
    );
}

#[test]
fn a_folder_keeps_its_owners_times_links_and_attributes() {
    let fixture = Fixture::new();
    let noted = fixture.write("root/etc/noted", "1");
    setxattr(&noted, "user.note", b"kept", XattrFlags::empty()).unwrap();
    fixture.shell("cd root; ln etc/noted hard; ln -s /etc/hostname soft; mkfifo -m 640 pipe");
    let listing = fixture.list(&fixture.import("root"));
    assert_same(&listing, &list_folder(&fixture.path("root")), |_, node| (node.owner, node.mtime));
    assert_eq!(listing["hard"], listing["etc/noted"]);
    assert_eq!(listing["hard"].xattrs["user.note"], b"kept");
}

#[test]
fn each_format_of_gnu_tar_gives_the_disk_that_its_folder_does() {
    let fixture = Fixture::new();
    let long = format!("{0}/{0}", "n".repeat(120));
    fixture.write(&format!("root/{long}"), "long");
    let sparse = File::create(fixture.path("root/sparse")).unwrap();
    sparse.set_len(5_000_001).unwrap();
    // More parts than fit in a header and one further block.
    for part in 1..70 {
        sparse.write_all_at(&noise(&part.to_string(), 5000), part * 65_000).unwrap();
    }
    fixture
        .shell(&format!("cd root; ln {long} z; ln -s {long} s; find . -exec touch -hd @9 {{}} +"));
    let image = fixture.import("root");
    assert_same(&fixture.extract(&image), &list_folder(&fixture.path("root")), |_, _| ());
    for (number, options) in [
        "--format=gnu",
        "--format=gnu --sparse",
        "--format=pax",
        "--format=pax --sparse --sparse-version=0.0",
        "--format=pax --sparse --sparse-version=0.1",
        "--format=pax --sparse --sparse-version=1.0 --gzip",
    ]
    .into_iter()
    .enumerate()
    {
        fixture.shell(&format!("tar {options} -cf {number}.tar -C root ."));
        assert_eq!(fixture.import(format!("{number}.tar")).id, image.id, "{options}");
    }
}

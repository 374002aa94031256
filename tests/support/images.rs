//! A small image for Linux guests, and the hosts that run it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use mvm_agent::protocol::{Request, VERSION};
use mvm_store::{MapReader, StoreConfig, StoreUrl, Stores};
use mvm_wire::{Channel, Fd, frame};
use serde_json::{Value, json};
use tar::EntryType::{self, Char, Directory, Fifo, Link, Regular, Symlink};

use super::fixtures::{build, probe};
use super::lab::is_inside;
use super::{Host, MVM, TIMEOUT, linux, noise, run};

pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The image serves `/www` on port 80. Each hook runs the script of its name in `/tmp`, if any.
const CONFIG: &[&str] = &[
    "--config.entrypoint=env",
    "--config.entrypoint=FROM_ENTRYPOINT=yes",
    "--config.cmd=httpd",
    "--config.cmd=-f",
    "--config.env=FROM_IMAGE=a b",
    "--config.workingdir=/www",
];
const HOOK: &[u8] = b"#!/bin/sh\ntest ! -f /tmp/${0##*/} || . /tmp/${0##*/}\n";

/// A path, a kind, a mode, an owner, and the content or the link's target.
type Entry<'a> = (&'a str, EntryType, u32, u64, &'a [u8]);

fn layer(entries: &[Entry]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(path, kind, mode, owner, data) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner + 1);
        header.set_mtime(1_700_000_000 + path.len() as u64);
        header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
        header.set_size(if kind == Regular { data.len() as u64 } else { 0 });
        match kind {
            Link | Symlink => tar.append_link(&mut header, path, str::from_utf8(data).unwrap()),
            _ => tar.append_data(&mut header, path, data),
        }
        .unwrap();
    }
    tar.into_inner().unwrap()
}

fn layers(probe: &[u8]) -> [Vec<u8>; 2] {
    let busybox = fs::read("/bin/busybox").unwrap();
    let applets = run(Command::new("/bin/busybox").arg("--list"));
    let applets: Vec<String> = applets
        .lines()
        .filter(|&name| name != "busybox")
        .map(|name| format!("bin/{name}"))
        .collect();
    let folders = "bin etc etc/mvm etc/mvm/hooks www tree tree/gone tree/opaque tree/opaque/old";
    let blob = noise("blob", 8 << 20);
    let mut base: Vec<Entry> =
        folders.split(' ').map(|path| (path, Directory, 0o755, 0, &[][..])).collect();
    base.extend(applets.iter().map(|path| (&path[..], Symlink, 0o777, 0, &b"busybox"[..])));
    base.extend::<[Entry; _]>([
        ("bin/busybox", Regular, 0o755, 0, &busybox),
        ("bin/probe", Regular, 0o755, 0, probe),
        ("blob", Regular, 0o644, 0, &blob),
        ("etc/passwd", Regular, 0o644, 0, b"root:x:0:0::/root:\napp:x:1000:100::/home/app:\n"),
        ("etc/mvm/hooks/pre-snapshot", Regular, 0o755, 0, HOOK),
        ("etc/mvm/hooks/post-snapshot", Regular, 0o755, 0, HOOK),
        ("etc/mvm/hooks/post-restore", Regular, 0o755, 0, HOOK),
        ("tmp", Directory, 0o1777, 0, b""),
        ("www/index.html", Regular, 0o644, 0, b"hello\n"),
        ("tree/gone/file", Regular, 0o644, 0, b"gone"),
        ("tree/deleted", Regular, 0o644, 0, b"deleted"),
        ("tree/opaque/old/file", Regular, 0o644, 0, b"hidden"),
        ("tree/first", Regular, 0o640, 5, b"linked"),
        ("tree/second", Link, 0o640, 5, b"tree/first"),
        ("tree/third", Link, 0o640, 5, b"tree/first"),
    ]);
    let changes: [Entry; _] = [
        ("tree", Directory, 0o755, 0, b""),
        ("tree/.wh.gone", Regular, 0, 0, b""),
        ("tree/.wh.deleted", Regular, 0, 0, b""),
        ("tree/opaque", Directory, 0o2750, 7, b""),
        ("tree/opaque/new", Regular, 0o4755, 70000, b"new"),
        ("tree/opaque/.wh..wh..opq", Regular, 0, 0, b""),
        ("tree/first", Regular, 0, 0, b"replaced"),
        ("tree/null", Char, 0o666, 0, b""),
        ("tree/pipe", Fifo, 0o600, 0, b""),
        ("tree/link", Symlink, 0o777, 9, b"../nowhere"),
    ];
    [layer(&base), layer(&changes)]
}

/// An OCI layout that `umoci` has made, with the tag `v1`.
pub fn busybox_image() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let _ = kernel_cache();
        build("busybox", |target| {
            let (image, file) = (format!("{}:v1", target.display()), target.with_extension("part"));
            let umoci = |command: &str, more: &[&str]| {
                run(Command::new("umoci")
                    .args(command.split(' '))
                    .args(["--image", &image])
                    .args(more))
            };
            run(Command::new("umoci").args(["init", "--layout"]).arg(target));
            umoci("new", &[]);
            for layer in layers(&fs::read(probe()).unwrap()) {
                fs::write(&file, layer).unwrap();
                umoci("raw add-layer", &[file.to_str().unwrap()]);
            }
            umoci("config", CONFIG);
        })
    });
    &PATH
}

/// The files of that image's layers, with the lowest first.
pub fn busybox_layers() -> Vec<PathBuf> {
    let layout = Path::new(busybox_image());
    let blob = |entry: &Value| {
        layout.join("blobs").join(entry["digest"].as_str().unwrap().replace(':', "/"))
    };
    let read = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let manifest = read(blob(&read(layout.join("index.json"))["manifests"][0]));
    manifest["layers"].as_array().unwrap().iter().map(blob).collect()
}

/// The unpacked kernel, its initramfs and its modules disk, which would take the lab long to make.
fn kernel_cache() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("kernels", |cache| {
            let (kernel, agent) =
                (Path::new(&linux().bzimage), Path::new(MVM).with_file_name("mvm-agent"));
            mvm_linux::cached_elf(&File::open(kernel).unwrap(), cache).unwrap();
            mvm_linux::modules_disk(&kernel.canonicalize().unwrap(), cache).unwrap();
            mvm_linux::guest_initramfs(
                &kernel.canonicalize().unwrap(),
                &agent,
                mvm_agent::protocol::MODULES,
                cache,
            )
            .unwrap();
        })
    });
    &PATH
}

/// A store with the image `busybox`, and the snapshot `booted` of it. Most tests start from there,
/// since a restore takes the lab a fraction of a boot's time.
fn booted_store() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let path = format!("{}/booted", env!("CARGO_TARGET_TMPDIR"));
        // In the lab each test is a process, and what one writes lasts until the lab ends.
        let path = if is_inside() { "/run/booted".to_owned() } else { path };
        if !is_inside() || !Path::new(&path).exists() {
            let host = Host::for_images();
            host.ok(&format!("image import '{}' busybox", busybox_image()));
            // Clones' randomness must not come from the CPU, and the lab's TSC must count as a clock.
            // This list replaces the one with which mvm hides cx16 in the lab.
            host.run_image(
                "busybox --name vm --cpus 2 --ready-port 80 --cmdline 'clearcpuid=rdrand,rdseed,cx16 tsc=reliable'",
            );
            println!("{}", host.ok("snapshot create vm booted --stop"));
            let _ = fs::remove_dir_all(&path);
            run(Command::new("mv").arg(host.path("home/store")).arg(&path));
        }
        path
    });
    &PATH
}

impl Host {
    /// Makes a host that can boot Linux, with the kernel cache that all tests share.
    pub fn for_images() -> Self {
        let mut host = Self::new();
        host.set("MVM_LINUX", &linux().root);
        fs::create_dir_all(host.path("home/cache")).unwrap();
        symlink(kernel_cache(), host.path("home/cache/kernels")).unwrap();
        host
    }

    /// Makes a host whose store has the image `busybox` and the snapshot `booted`.
    pub fn with_booted() -> Self {
        let host = Self::for_images();
        run(Command::new("cp").arg("-r").arg(booted_store()).arg(host.path("home/store")));
        host
    }

    /// Imports `layers` as an image. `config` has Docker's form, parts of which `umoci` cannot write.
    pub fn import_with_config(&self, name: &str, layers: &[PathBuf], config: &Value) {
        let folder = self.path(&format!("{name}.saved"));
        let names = Vec::from_iter((0..layers.len()).map(|number| format!("layer{number}")));
        fs::create_dir(&folder).unwrap();
        layers
            .iter()
            .zip(&names)
            .for_each(|(layer, name)| symlink(layer, folder.join(name)).unwrap());
        let manifest = json!([{"Config": "config.json", "Layers": names}]);
        fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
        let diff_id = |layer| {
            let sum =
                run(Command::new("sh").args(["-c", "gzip -dcf \"$0\" | sha256sum"]).arg(layer));
            format!("sha256:{sum:.64}")
        };
        let diff_ids = Vec::from_iter(layers.iter().map(diff_id));
        let blob = json!({"config": config, "rootfs": {"diff_ids": diff_ids}});
        fs::write(folder.join("config.json"), blob.to_string()).unwrap();
        self.ok(&format!("image import {name}.saved {name}"));
    }

    /// Sends a request straight to a guest's agent, and returns the connection.
    pub fn agent(&self, vm: &str, port: u32, request: &Request) -> Channel {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let vmm = mvm_vmm::Vmm::new(self.path(&format!("home/run/vms/{vm}/control.sock")));
        vmm.connect(Fd::new(theirs), port, frame::encode(VERSION, request).unwrap()).unwrap();
        Channel::new(ours, VERSION).with_timeout(TIMEOUT).unwrap()
    }

    /// Flags that keep a busy lab from running into mvm's own time limits.
    pub fn timeout_flags() -> String {
        format!("--ready-timeout {0} --hook-timeout {0}", TIMEOUT.as_secs())
    }

    #[track_caller]
    pub fn run_image(&self, arguments: &str) -> Value {
        self.json(&format!("run -d --memory 256 {} {arguments}", Self::timeout_flags()))
    }

    /// Restores a snapshot of a Linux guest, with time limits that suit the lab.
    #[track_caller]
    pub fn clone_of(&self, arguments: &str) -> Value {
        self.json(&format!("snapshot restore {} {arguments}", Self::timeout_flags()))
    }

    /// Runs a script in a guest, and returns its output without the last newline.
    #[track_caller]
    pub fn sh(&self, vm: &str, script: &str) -> String {
        run(self.command(&format!("exec {vm} -- sh -ec")).arg(script)).trim_end().to_owned()
    }

    /// What a guest has written to its serial console, which `logs` shows with the standard error.
    pub fn serial_log(&self, vm: &str) -> String {
        String::from_utf8_lossy(&self.output(&format!("logs {vm}")).stderr).into_owned()
    }

    /// Starts a script in a guest, and does not wait for it.
    #[track_caller]
    pub fn background(&self, vm: &str, script: &str) {
        self.sh(vm, &format!("({script}) </dev/null >/dev/null 2>&1 &"));
    }
}

/// Writes one of a snapshot's page maps, or an image's `disk`, to a sparse file.
#[tokio::main(flavor = "current_thread")]
pub async fn export_map(host: &Host, snapshot: &str, map: &str, target: &Path) {
    let config = StoreConfig::from(StoreUrl::Dir(host.path("home/store")));
    let store = Stores::new(host.path("cache")).open(&config).await.unwrap();
    let catalog = if map == "disk" { store.images() } else { store.clone() };
    let root = catalog.find(&snapshot.parse().unwrap()).await.unwrap().manifest.maps[map].clone();
    let (file, map) = (File::create(target).unwrap(), MapReader::new(store, root));
    file.set_len(map.root().bytes()).unwrap();
    for number in map.root().leaves() {
        for (page, bytes) in map.leaf(number).await.unwrap().unwrap().read(|_| true).await.unwrap()
        {
            file.write_all_at(&bytes, page.byte_offset()).unwrap();
        }
    }
}

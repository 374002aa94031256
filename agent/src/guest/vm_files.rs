//! The files that belong to one VM and not to its image: `/etc/hosts` and the like, `boot_id`, and
//! those in `/run/mvm`.
//!
//! They lie in two tmpfs of the agent's, and the workload gets mounts of them. So the agent reaches
//! them whatever the workload hides or removes, and they never end up in a committed image.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc::{O_NOFOLLOW, O_PATH};
use nix::mount::MsFlags;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::mounts::{self, AddedPaths, DATA_ONLY};
use super::root::outside;

/// The agent's folder for the files that are mounted one by one.
const SETTINGS: &str = "/vm/settings";
/// The agent's folder for the files in `/run/mvm`. The workload can fill `SETTINGS`, but not this.
const SHARED: &str = "/vm/shared";
/// Where the workload has `SHARED`.
const SHARED_MOUNT: &str = "/.mvm";
/// The documented way to `SHARED_MOUNT`. It is a link, since a mount would make `rm -r /run/*` and
/// `umount /run` fail, which work under Docker.
const LINK: &str = "/run/mvm";
/// How long a removed link stays away, so that an `rm -r /run` in progress finds `/run` empty.
const RELINK_DELAY: Duration = Duration::from_millis(100);

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
                     fe00::0\tip6-localnet\nff00::0\tip6-mcastprefix\n\
                     ff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";
/// The name and first content of each file that is mounted in `/etc`.
const ETC_FILES: &[(&str, &str)] = &[("hostname", ""), ("hosts", HOSTS), ("resolv.conf", "")];

/// The agent's path for `boot_id` or for a file in `/etc`.
pub(super) fn setting(name: &str) -> PathBuf {
    Path::new(SETTINGS).join(name)
}

/// The agent's path for a file in `/run/mvm`.
pub(super) fn shared(name: &str) -> PathBuf {
    Path::new(SHARED).join(name)
}

/// Creates the agent's folders, and the files that are mounted one by one.
pub(super) fn create() -> io::Result<()> {
    for folder in [SETTINGS, SHARED] {
        fs::create_dir_all(folder)?;
        mounts::mount_new("mvm", folder, "tmpfs", DATA_ONLY, "mode=755,size=1m")?;
    }
    ETC_FILES.iter().try_for_each(|(name, text)| fs::write(setting(name), text))?;
    // A file that stays open for writing keeps the workload from making the whole tmpfs read-only.
    create_read_only(&setting("boot_id")).map(std::mem::forget)
}

/// Creates an empty file that all users can read, and opens it for writing.
pub(super) fn create_read_only(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(0o444)).map(|()| file)
}

/// Mounts the files for the workload. The caller must have entered the workload's root.
pub(super) fn mount(added: &mut AddedPaths) -> io::Result<()> {
    // The kernel's own `boot_id` cannot be changed.
    mounts::bind(&outside(setting("boot_id")), Path::new(BOOT_ID))?;
    for (name, _) in ETC_FILES {
        let path = Path::new("/etc").join(name);
        // The image may have a link here, such as into /run, which an init system covers. So the file
        // is mounted on the link itself.
        if path.is_symlink() {
            let link = File::options().read(true).custom_flags(O_PATH | O_NOFOLLOW).open(&path)?;
            let target = PathBuf::from(format!("/proc/self/fd/{}", link.as_raw_fd()));
            mounts::bind(&outside(setting(name)), &target)?;
            continue;
        }
        match added.create_file(&path) {
            // The user has put a read-only disk there.
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {}
            created => created.and_then(|()| mounts::bind(&outside(setting(name)), &path))?,
        }
    }
    let shared = Path::new(SHARED_MOUNT);
    added.create_folder(shared)?;
    mounts::bind(&outside(SHARED), shared)?;
    mounts::remount(shared, MsFlags::MS_BIND | MsFlags::MS_RDONLY | DATA_ONLY)?;
    added.create_folder(Path::new("/run"))?;
    added.record(Path::new(LINK));
    restore_link();
    Ok(())
}

/// Makes the link `/run/mvm` if it is missing, and if the workload's `/run` allows that. The caller
/// must be in the workload's mount namespace.
pub(super) fn restore_link() {
    if fs::read_link(LINK).is_err() {
        let _ = (fs::create_dir("/run"), fs::remove_dir(LINK), symlink(SHARED_MOUNT, LINK));
    }
}

/// Restores the link whenever the workload removes it or mounts over it, forever. The caller must
/// be in the workload's mount namespace, and `mount_table` is that namespace's `mountinfo`.
pub(super) fn keep_link(mount_table: &File) -> io::Result<std::convert::Infallible> {
    let removals = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    loop {
        restore_link();
        // After a mount, this is another folder than before.
        let _ = inotify::add_watch(&removals, "/run", WatchFlags::DELETE | WatchFlags::MOVED_FROM);
        let mut fds = [
            PollFd::new(mount_table.as_fd(), PollFlags::POLLPRI),
            PollFd::new(removals.as_fd(), PollFlags::POLLIN),
        ];
        let _ = poll(&mut fds, PollTimeout::NONE);
        if fds[1].any() == Some(true) {
            // A mount ends the delay.
            let _ = poll(&mut fds[..1], RELINK_DELAY.try_into().unwrap_or(PollTimeout::ZERO));
            let mut events = inotify::Reader::new(&removals, &mut buffer);
            while events.next().is_ok() {}
        }
    }
}

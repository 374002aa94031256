//! Finds the files that an S3 client is built from (credentials, config and CA bundle), and detects
//! when they have changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::task::spawn_blocking;

use crate::{AwsEnv, Result};

/// A file that changed more recently than this counts as still changing. File times move in ticks
/// of up to 10 ms, so a second change may hide behind a recent one.
const MIN_FILE_AGE: Duration = Duration::from_millis(20);

/// The credentials file and the config file, where the SDK looks for them.
pub(super) fn profile_files(aws: &AwsEnv) -> [PathBuf; 2] {
    [("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config")]
        .map(|(variable, default)| {
            let path = Path::new(aws.get(variable).unwrap_or(default));
            match (path.strip_prefix("~"), aws.get("HOME")) {
                (Ok(rest), Some(home)) => Path::new(home).join(rest),
                _ => path.to_owned(),
            }
        })
}

/// The metadata of those files at one moment. Taking it costs one `stat` for each file.
pub(super) struct FilesStamp {
    files: Vec<Option<FileVersion>>,
    /// Whether every file was older than `MIN_FILE_AGE`.
    is_settled: bool,
}

#[derive(PartialEq)]
struct FileVersion {
    inode: (u64, u64),
    len: u64,
    /// The inode's change time, since the epoch. Unlike the modification time, no program can set
    /// it.
    changed: Duration,
}

impl FilesStamp {
    pub async fn take(aws: &AwsEnv) -> Result<Self> {
        let paths =
            profile_files(aws).into_iter().chain(aws.get("AWS_CA_BUNDLE").map(PathBuf::from));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let files: Vec<_> = spawn_blocking(|| paths.map(FileVersion::of).collect()).await?;
        let is_settled =
            files.iter().flatten().all(|file| file.changed.abs_diff(now) > MIN_FILE_AGE);
        Ok(Self { files, is_settled })
    }

    /// Whether the files still hold what was read just after this stamp, given a stamp taken `now`.
    pub fn is_unchanged(&self, now: &Self) -> bool {
        self.is_settled && self.files == now.files
    }
}

impl FileVersion {
    fn of(path: PathBuf) -> Option<Self> {
        // A device such as /dev/null is ignored: it has no content to change, but its times may
        // change.
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let changed =
            Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
        Some(Self { inode: (file.dev(), file.ino()), len: file.len(), changed })
    }
}

//! The files that an S3 client is built from, and whether they have changed since.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::task::spawn_blocking;

use crate::{AwsEnv, Result};

/// File times move in ticks of up to 10 ms, so a second change may hide behind a recent one.
const SETTLED: Duration = Duration::from_millis(20);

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

/// The state of the files at one time, for one `stat` each.
pub(super) struct Stamp {
    files: Vec<Option<Version>>,
    is_settled: bool,
}

#[derive(PartialEq)]
struct Version {
    inode: (u64, u64),
    len: u64,
    /// Since the epoch. Unlike the time of modification, no program can set it.
    changed: Duration,
}

impl Stamp {
    pub async fn take(aws: &AwsEnv) -> Result<Self> {
        let paths =
            profile_files(aws).into_iter().chain(aws.get("AWS_CA_BUNDLE").map(PathBuf::from));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let files: Vec<_> = spawn_blocking(|| paths.map(Version::of).collect()).await?;
        let is_settled = files.iter().flatten().all(|file| file.changed.abs_diff(now) > SETTLED);
        Ok(Self { files, is_settled })
    }

    /// Whether what was read just after this stamp is still what the files hold `now`.
    pub fn holds(&self, now: &Self) -> bool {
        self.is_settled && self.files == now.files
    }
}

impl Version {
    fn of(path: PathBuf) -> Option<Self> {
        // A device such as /dev/null has no content to change, and its times may.
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let changed =
            Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
        Some(Self { inode: (file.dev(), file.ino()), len: file.len(), changed })
    }
}

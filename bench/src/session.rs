//! The state that all snapshot benchmarks share: the guest, a private store, the optional
//! Firecracker build, and the loop of rounds.

use std::fs::File;
use std::path::{self, Path, PathBuf};
use std::thread;

use anyhow::{Context as _, Result};
use mvm_api::{Name, Prefetch};
use tempfile::TempDir;

use crate::args::SnapshotBench;
use crate::firecracker::Firecracker;
use crate::guest::{self, Guest, Kernel, Request};
use crate::mvm::{Client, Daemon, Store};
use crate::report::{Host, Report, Samples, Setup};
use crate::timing::SETTLE_TIME;
use crate::wait::Timeouts;
use crate::{Context, print_status, scratch};

/// One run of a snapshot benchmark. Dropping it removes the run's temporary folder.
pub struct Session {
    pub context: Context,
    pub guest: Guest,
    pub request: Request,
    /// The private store, in the temporary folder.
    pub store: Store,
    pub firecracker: Option<Firecracker>,
    pub timeouts: Timeouts,
    pub runs: usize,
    pub concurrency: usize,
    pub records_working_set: bool,
    /// Whether snapshots are dropped from the page cache before each sample.
    is_cold: bool,
    host: Host,
    scratch: TempDir,
}

impl Session {
    pub fn new(kind: &SnapshotBench, mut context: Context) -> Result<Self> {
        let args = kind.common();
        if let Some(program) = &args.program {
            // The path must work from Firecracker's folder too.
            context.program = path::absolute(program)?;
        }
        let timeouts = Timeouts::new(args.timeout, &context);
        let scratch = scratch::create()?;
        let find = |build| Firecracker::find(build, scratch.path(), timeouts.wait_limit.clone());
        let firecracker = args.firecracker.as_deref().map(find).transpose()?;
        let store = Store::local(&store_folder(&scratch))?;

        let daemon = Daemon::start(&context.program, scratch.path(), timeouts.clone())?;
        let guest = match &args.guest.snapshot {
            None => Guest::Kernel(Kernel::new(&args.guest, scratch.path())?),
            Some(name) => {
                print_status(format_args!("Copying {name} into a private store"));
                let users_store =
                    Store::new(&context.store, &context.store_environment).with_key(&context.key);
                Guest::Snapshot(daemon.connect(&users_store)?.copy(name, &store)?)
            }
        };
        let host = Host::describe(
            context.is_emulated,
            daemon.connect(&store)?.version()?,
            firecracker.as_ref().map(Firecracker::version).transpose()?,
        );
        Ok(Self {
            context,
            guest,
            request: Request::new(&args.request)?,
            store,
            firecracker,
            timeouts,
            runs: kind.runs(),
            concurrency: args.concurrency,
            records_working_set: kind.records_working_set(),
            is_cold: args.cold_page_cache,
            host,
            scratch,
        })
    }

    pub fn folder(&self) -> &Path {
        self.scratch.path()
    }

    pub fn store_folder(&self) -> PathBuf {
        store_folder(&self.scratch)
    }

    /// Starts a new daemon, which has a new page handler and empty caches.
    pub fn daemon(&self) -> Result<Daemon> {
        Daemon::start(&self.context.program, self.folder(), self.timeouts.clone())
    }

    /// Boots the guest, or restores it if it is a snapshot, and returns the VM's name.
    pub fn launch(&self, client: &mut Client) -> Result<Name> {
        match &self.guest {
            Guest::Kernel(kernel) => client.boot(kernel),
            Guest::Snapshot(name) => Ok(client.restore(name, Prefetch::Map)?.name),
        }
    }

    /// Creates the snapshot that the samples restore, and returns its name in the private store.
    /// The daemon that creates it is not used again, so that its caches help no sample.
    pub fn prepare(&self) -> Result<String> {
        print_status("Preparing the snapshot");
        let daemon = self.daemon()?;
        let mut client = daemon.connect(&self.store)?;
        let name = match &self.guest {
            Guest::Snapshot(name) => name.clone(),
            Guest::Kernel(kernel) => {
                // The folder's name is random, so no snapshot in a shared bucket has it either.
                let name = self.folder().file_name().unwrap_or_default().display().to_string();
                let vm = client.boot(kernel)?;
                self.check(&client.ask(&vm, &self.request)?)?;
                client.snapshot(&vm, &name)?;
                client.stop(&vm)?;
                name
            }
        };
        if self.records_working_set {
            client.record(&name, &self.request)?;
        }
        Ok(name)
    }

    /// Fails if the guest is the witness and its `output` reports wrong pages.
    pub fn check(&self, output: &str) -> Result<()> {
        if self.guest.is_witness() { guest::check_witness(output) } else { Ok(()) }
    }

    /// Prepares the host for a sample: drops the store from the page cache if the user asked for
    /// that, and lets the last sample's background work finish.
    pub fn settle(&self) -> Result<()> {
        let store = store_folder(&self.scratch);
        if store.exists() {
            self.evict_if_cold(&store)?;
        }
        // The last sample's files were removed from this folder. A journalling file system would
        // make the next sync pay for that, whichever system asks for it.
        File::open(self.folder())?.sync_all()?;
        thread::sleep(SETTLE_TIME);
        Ok(())
    }

    /// Drops `folder` from the page cache, if `--cold-page-cache` was given.
    pub fn evict_if_cold(&self, folder: &Path) -> Result<()> {
        if self.is_cold {
            scratch::evict(folder).context("cannot drop a snapshot from the page cache")?;
        }
        Ok(())
    }

    /// Runs `round` once to warm up, and then `runs` times to take samples. Each round samples
    /// every case, so that a drift in the host's speed affects all cases alike.
    pub fn rounds(
        &self,
        samples: &mut Samples,
        mut round: impl FnMut(&mut Samples) -> Result<()>,
    ) -> Result<()> {
        print_status("Warming up");
        round(&mut Samples::default())?;
        self.kept_rounds(samples, round)
    }

    /// Like `rounds`, without the round that warms up.
    pub fn kept_rounds(
        &self,
        samples: &mut Samples,
        mut round: impl FnMut(&mut Samples) -> Result<()>,
    ) -> Result<()> {
        (1..=self.runs).try_for_each(|run| {
            print_status(format_args!("Round {run} of {}", self.runs));
            round(samples)
        })
    }

    pub fn report(&self, kind: &SnapshotBench, samples: Samples) -> Report {
        let s3_delay = match kind {
            SnapshotBench::Restore(args) if args.s3.is_some() => {
                Some(args.delay.unwrap_or_default())
            }
            _ => None,
        };
        let store_is_in_memory = scratch::is_in_memory(self.folder(), &self.context);
        let setup = Setup {
            guest: self.guest.to_string(),
            request: self.request.to_string(),
            runs: self.runs,
            concurrency: Some(match kind {
                SnapshotBench::Burst(args) => args.count,
                _ => self.concurrency,
            }),
            recorded_working_set: self.records_working_set,
            // A file on a tmpfs cannot be dropped from the page cache.
            page_cache_is_warm: !self.is_cold || store_is_in_memory,
            store_is_in_memory,
            s3_delay_ms: s3_delay.map(mvm_api::millis),
        };
        Report::new(kind.name(), setup, self.host.clone(), samples)
    }
}

fn store_folder(scratch: &TempDir) -> PathBuf {
    scratch.path().join("store")
}

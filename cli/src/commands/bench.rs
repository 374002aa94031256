//! `mvm bench`: gathers what the benchmarks need to know about this host, and runs them.

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use mvm_bench::{Bench, Context, Lab};
use mvm_daemon::{Config, Home};
use mvm_linux::Kernel;
use tokio::task::spawn_blocking;

use super::{exit_status, termination_signal};
use crate::output::Output;
use crate::store_choice::{StoreChoice, aws_variables};

/// Runs the benchmark on a blocking thread. At a signal, it tells the benchmark to stop, and waits
/// until the benchmark has cleaned up.
pub async fn run(out: Output, bench: Bench, store: StoreChoice) -> Result<ExitCode> {
    let config = Config::load(&Home::from_env()?)?;
    let (store, key) = (store.url.unwrap_or(config.store), store.key.unwrap_or(config.key));
    let (interrupted, stop) = (termination_signal()?, Arc::new(AtomicBool::new(false)));
    let context = Context {
        program: env::current_exe()?,
        store: store.to_string(),
        key: key.to_string(),
        store_environment: aws_variables(),
        is_emulated: env::var_os("MVM_IN_LAB").is_some(),
        kernel: if mvm_lab::kvm_boots_linux() {
            Kernel::find().map(|kernel| kernel.image).map_err(|error| error.to_string())
        } else {
            Err("this host's KVM cannot boot Linux; use `mvm lab`".to_owned())
        },
        lab: match (!mvm_lab::kvm_boots_linux()).then(mvm_lab::check) {
            None => Lab::NotNeeded,
            Some(Ok(_)) => Lab::Available,
            Some(Err(error)) => Lab::Missing(format!("it needs the lab: {error}")),
        },
        no_network: mvm_runtime::find_passt().err().map(|error| error.to_string()),
        stop: stop.clone(),
    };
    let mut running = spawn_blocking(move || mvm_bench::run(bench, context));
    tokio::select! {
        results = &mut running => {
            let results = results??;
            exit_status(out.show(&results, ToString::to_string), !results.has_failure())
        }
        status = interrupted => {
            stop.store(true, Ordering::Relaxed);
            drop(running.await);
            Ok(status)
        }
    }
}

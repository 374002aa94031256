use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use mvm_bench::{Bench, Context};
use mvm_linux::Kernel;
use mvm_service::{Config, Home};
use mvm_store::AwsEnv;
use tokio::task::spawn_blocking;

use super::{interruption, success};
use crate::client::StoreChoice;
use crate::output::Output;

pub async fn run(out: Output, bench: Bench, store: StoreChoice) -> Result<ExitCode> {
    let config = Config::load(&Home::from_env()?)?;
    let (store, key) = (store.url.unwrap_or(config.store), store.key.unwrap_or(config.key));
    let (interrupted, stop) = (interruption()?, Arc::new(AtomicBool::new(false)));
    let variables = AwsEnv::current();
    let context = Context {
        program: env::current_exe()?,
        store: store.to_string(),
        key: key.to_string(),
        store_environment: variables
            .iter()
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect(),
        is_emulated: env::var_os("MVM_IN_LAB").is_some(),
        kernel: if mvm_lab::kvm_boots_linux() {
            Kernel::find().map(|kernel| kernel.image).map_err(|error| error.to_string())
        } else {
            Err("this host's KVM cannot boot Linux; use `mvm lab`".to_owned())
        },
        no_network: mvm_service::find_passt().err().map(|error| error.to_string()),
        stop: stop.clone(),
    };
    let mut running = spawn_blocking(move || mvm_bench::run(bench, context));
    tokio::select! {
        report = &mut running => out.show(&report??, ToString::to_string).map(success),
        status = interrupted => {
            stop.store(true, Ordering::Relaxed);
            drop(running.await);
            Ok(status)
        }
    }
}

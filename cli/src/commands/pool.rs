//! `mvm pool`: manages pools of VMs that are restored ahead of time.

use std::process::ExitCode;

use anyhow::Result;
use mvm_api::{CreatePool, PoolInfo, TakeVm, UpdatePool};
use mvm_client::Client;

use super::instance::fault_timeout_ms;
use super::{millis, remove_each};
use crate::args::Pool;
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Pool) -> Result<ExitCode> {
    let pool_name = |pool: &PoolInfo| pool.name.to_string();
    match command {
        Pool::Create { pool, snapshot, size, wait, fault_timeout, prefetch, warm } => {
            let request = CreatePool {
                name: pool,
                snapshot,
                size,
                timeout_ms: warm.timeout.map(millis),
                warm: warm.into_request(),
                fault_timeout_ms: fault_timeout_ms(fault_timeout)?,
                prefetch: prefetch.into(),
                wait,
            };
            out.show(&client.create_pool(&request).await?, pool_name)?;
        }
        Pool::Take { pool, instance } => {
            // MVM_FAULT_TIMEOUT applied when the pool was created, so only the flag counts here.
            let fault_timeout_ms = instance.guest.fault_timeout.map(millis);
            let instance = mvm_api::Instance { fault_timeout_ms, ..instance.into_request()? };
            let taken = client.take_from_pool(&pool, &TakeVm { instance }).await?;
            out.show(&taken, |taken| taken.vm.name.to_string())?;
        }
        Pool::List => {
            let pools = client.list_pools().await?;
            let header = ["NAME", "SNAPSHOT", "ID", "READY", "WARMED", "NOTE"];
            out.show(&pools, |pools| output::table_with_header(header, pools.iter().map(row)))?;
        }
        Pool::Update { pool, size, snapshot, wait } => {
            let request = UpdatePool { snapshot, size, wait };
            out.show(&client.update_pool(&pool, &request).await?, pool_name)?;
        }
        Pool::Rm { pools } => {
            return remove_each(out, &pools, async |name| client.remove_pool(name).await).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(pool: &PoolInfo) -> [String; 6] {
    let outdated =
        (pool.outdated > 0).then(|| format!("{} from an earlier snapshot", pool.outdated));
    [
        pool.name.to_string(),
        pool.snapshot.to_string(),
        format!("{:.12}", pool.snapshot_id),
        format!("{}/{}", pool.ready, pool.size),
        if pool.warm.is_some() { "yes" } else { "no" }.to_owned(),
        pool.error.clone().or(outdated).unwrap_or_default(),
    ]
}

//! Sends the model's operations through the typed client, and keeps what the model needs of each reply.

use std::net::Ipv4Addr;
use std::time::SystemTime;

use mvm_api::{CreatePool, ForkVm, Instance, Port, Prefetch, RestoreSnapshot, Restored, RunVm};
use mvm_api::{TakeVm, UpdatePool, UpdateVm, VmInfo};
use mvm_client::{Client, Result};

use super::history::{Name, Op, Reply, VmView};
use crate::support::{TINY, api_name, witness};

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

/// What all the requests of one run have in common.
pub struct Requests {
    /// The snapshot to restore.
    pub snapshot: Name,
    /// If set, each restored or taken VM publishes a port on this address.
    pub port_address: Option<Ipv4Addr>,
}

impl Requests {
    pub async fn send(&self, mvm: &Client, op: Op) -> Result<Reply> {
        let named = |vm| Instance { name: Some(api_name(vm)), ..Instance::default() };
        let port = self.port_address.map(|ip| Port::tcp(ip.into(), 0, 80));
        let with_port = |vm| Instance { ports: Vec::from_iter(port), ..named(vm) };
        let started = |vms: Vec<Restored>| Reply::Started { pid: vms[0].pid, from_pool: false };
        Ok(match op {
            Op::Boot(vm) => {
                let request = RunVm {
                    instance: named(vm),
                    kernel: Some(witness().into()),
                    memory_bytes: Some(TINY.memory << 20),
                    ..RunVm::default()
                };
                Reply::Started { pid: mvm.run_vm(&request).await?.pid, from_pool: false }
            }
            Op::Restore(vm) => {
                let request = RestoreSnapshot { instance: with_port(vm), ..Default::default() };
                started(mvm.restore_snapshot(&api_name(self.snapshot), &request).await?)
            }
            Op::Replace(vm) => {
                let request = RestoreSnapshot { replace: Some(api_name(vm)), ..Default::default() };
                started(mvm.restore_snapshot(&api_name(self.snapshot), &request).await?)
            }
            Op::Fork { parent, child } => {
                let request = ForkVm { instance: named(child), count: None };
                started(mvm.fork_vm(&api_name(parent), &request).await?)
            }
            Op::Take { pool, vm } => {
                let request = TakeVm { instance: with_port(vm) };
                let taken = mvm.take_from_pool(&api_name(pool), &request).await?;
                Reply::Started { pid: taken.vm.pid, from_pool: taken.from_pool }
            }
            Op::Stop(vm) => mvm.stop_vm(&api_name(vm)).await.map(|_| Reply::Done)?,
            Op::Pause(vm) => Reply::Vm(view(mvm.pause_vm(&api_name(vm)).await?)),
            Op::Resume(vm) => Reply::Vm(view(mvm.resume_vm(&api_name(vm)).await?)),
            Op::SetTtl(vm, days) => {
                let ttl_ms = Some((days > 0).then_some(days * SECONDS_PER_DAY * 1000));
                let request = UpdateVm { ttl_ms, ..UpdateVm::default() };
                Reply::Vm(view(mvm.update_vm(&api_name(vm), &request).await?))
            }
            Op::Inspect(vm) => Reply::Vm(view(mvm.get_vm(&api_name(vm)).await?)),
            Op::List => Reply::Vms(mvm.list_vms().await?.into_iter().map(view).collect()),
            Op::CreatePool { pool, snapshot, size } => {
                let request = CreatePool {
                    name: api_name(pool),
                    snapshot: api_name(snapshot),
                    size,
                    warm: None,
                    timeout_ms: None,
                    fault_timeout_ms: None,
                    prefetch: Prefetch::default(),
                    wait: false,
                };
                mvm.create_pool(&request).await.map(|_| Reply::Done)?
            }
            Op::UpdatePool { pool, snapshot, size } => {
                let request = UpdatePool { snapshot: snapshot.map(api_name), size, wait: false };
                mvm.update_pool(&api_name(pool), &request).await.map(|_| Reply::Done)?
            }
            Op::RemovePool(pool) => mvm.remove_pool(&api_name(pool)).await.map(|_| Reply::Done)?,
            Op::InspectPool(pool) => {
                let pool = mvm.get_pool(&api_name(pool)).await?;
                Reply::Pool { snapshot: pool.snapshot.to_string(), size: pool.size }
            }
        })
    }
}

fn view(vm: VmInfo) -> VmView {
    let ttl_days = vm.expires.map_or(0, |expires| {
        let left = humantime::parse_rfc3339(&expires).unwrap().duration_since(SystemTime::now());
        (left.unwrap().as_secs() + SECONDS_PER_DAY / 2) / SECONDS_PER_DAY
    });
    VmView { name: vm.name.to_string(), pid: vm.pid, state: vm.state, ttl_days }
}

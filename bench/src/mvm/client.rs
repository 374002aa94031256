//! The API calls that the benchmarks make, each with the benchmark's timeouts filled in.

use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use mvm_api::{self as api, ErrorCode, Instance, Name, Prefetch, Restored};
use mvm_client::BlockingClient;
use serde_json::json;

use super::Store;
use crate::guest::{Kernel, Request};
use crate::wait::{CHECK_INTERVAL, WaitLimit};

/// A blocking client with one open connection to the daemon. Its methods take `&mut self` because
/// a second call at the same time would open another connection while the clock runs.
pub struct Client {
    client: BlockingClient,
    wait_limit: WaitLimit,
    /// The timeout that requests give the daemon for one step.
    timeout_ms: Option<u64>,
}

/// How [`Client::launch`] starts a VM.
pub enum Launch<'a> {
    Boot(Box<api::RunVm>),
    Restore { snapshot: &'a str },
    Fork { parent: &'a Name },
}

/// A VM with one published port.
pub struct PublishedVm {
    pub name: Name,
    pub pid: u32,
    pub host_port: u16,
}

impl Client {
    /// Connects at once, so that no measured call has to.
    pub(super) fn connect(
        client: &mvm_client::Client,
        wait_limit: WaitLimit,
        timeout: Duration,
    ) -> Result<Self> {
        let client = BlockingClient::new(client)?;
        client.call(|mvm| mvm.connect())?;
        let timeout_ms = Some(timeout.as_millis().try_into().unwrap_or(u64::MAX));
        Ok(Self { client, wait_limit, timeout_ms })
    }

    pub fn version(&mut self) -> Result<String> {
        Ok(self.call(|mvm| mvm.get_server())?.version)
    }

    pub(super) fn shut_down(&mut self) -> Result<()> {
        let request = api::Shutdown { keep_vms: false, discard: true };
        self.call(|mvm| mvm.shut_down(&request)).map(drop)
    }

    /// Boots a VM with one vCPU, and returns its name once it is ready.
    pub fn boot(&mut self, kernel: &Kernel) -> Result<Name> {
        let request = api::RunVm {
            instance: Instance { ready_timeout_ms: self.timeout_ms, ..Instance::default() },
            kernel: Some(kernel.image.clone()),
            initrd: kernel.initrd.clone(),
            cmdline: kernel.cmdline.clone(),
            memory_bytes: Some(kernel.memory_bytes),
            cpus: Some(1),
            ready_line: Some(kernel.ready_line.to_string()),
            ..api::RunVm::default()
        };
        Ok(self.call(|mvm| mvm.run_vm(&request))?.name)
    }

    /// Boots, restores or forks one VM. `instance` must publish exactly one port.
    pub fn launch(&mut self, how: Launch, instance: Instance) -> Result<PublishedVm> {
        let instance = self.with_timeouts(instance);
        let (name, pid, ports) = match how {
            Launch::Boot(request) => {
                let request = api::RunVm { instance, ..*request };
                let vm = self.call(|mvm| mvm.run_vm(&request))?;
                (vm.name, vm.pid, vm.ports)
            }
            Launch::Restore { snapshot } => {
                let vm = self.restore_one(snapshot, Prefetch::default(), instance)?;
                (vm.name, vm.pid, vm.ports)
            }
            Launch::Fork { parent } => {
                let vm = self.fork_one(parent, instance)?;
                (vm.name, vm.pid, vm.ports)
            }
        };
        Ok(PublishedVm { name, pid, host_port: only_item(ports, "ports")?.host })
    }

    pub fn import_image(&mut self, name: &str, source: api::ImageSource) -> Result<()> {
        let request =
            api::ImportImage { source, name: Some(name.parse()?), force: false, credentials: None };
        self.call(|mvm| mvm.import_image(&request)).map(drop)
    }

    /// Sends the guest a request, and returns its output.
    pub fn ask(&mut self, vm: &Name, request: &Request) -> Result<String> {
        let request = api::Ask { request: request.to_api(), timeout_ms: self.timeout_ms };
        Ok(self.call(|mvm| mvm.ask_vm(vm, &request))?.output)
    }

    /// Returns the page handler's counters for a VM, unless the VM has no handler.
    pub fn paging(&mut self, vm: &Name) -> Result<Option<api::PagingInfo>> {
        Ok(self.call(|mvm| mvm.get_vm(vm))?.paging)
    }

    pub fn memory_bytes(&mut self, vm: &Name) -> Result<u64> {
        Ok(self.call(|mvm| mvm.get_vm(vm))?.memory_bytes)
    }

    pub fn pause(&mut self, vm: &Name) -> Result<()> {
        self.call(|mvm| mvm.pause_vm(vm)).map(drop)
    }

    pub fn stop(&mut self, vm: &Name) -> Result<()> {
        self.call(|mvm| mvm.stop_vm(vm)).map(drop)
    }

    pub fn sleep(&mut self, vm: &Name) -> Result<()> {
        self.call(|mvm| mvm.sleep_vm(vm)).map(drop)
    }

    pub fn wake(&mut self, vm: &Name) -> Result<Restored> {
        self.call(|mvm| mvm.wake_vm(vm))?.woken.ok_or_else(|| anyhow!("{vm} was not asleep"))
    }

    pub fn fork(&mut self, vm: &Name) -> Result<Restored> {
        self.fork_one(vm, Instance::default())
    }

    pub fn snapshot(&mut self, vm: &Name, name: &str) -> Result<api::SnapshotCreated> {
        let request = snapshot_request(vm, name)?;
        self.call(|mvm| mvm.create_snapshot(&request))
    }

    pub fn replace_snapshot(&mut self, vm: &Name, name: &str) -> Result<()> {
        let request = api::CreateSnapshot { force: true, ..snapshot_request(vm, name)? };
        self.call(|mvm| mvm.create_snapshot(&request)).map(drop)
    }

    pub fn list_snapshots(&mut self) -> Result<()> {
        self.call(|mvm| mvm.list_snapshots()).map(drop)
    }

    /// Runs the store's garbage collection with no grace period.
    pub fn collect_garbage(&mut self) -> Result<()> {
        let request = api::CollectStore { grace_ms: Some(0), dry_run: false, clear_alarms: false };
        self.call(|mvm| mvm.collect_store(&request)).map(drop)
    }

    pub fn pull(&mut self, snapshot: &str) -> Result<()> {
        let snapshot: Name = snapshot.parse()?;
        let request = api::PullSnapshot { only_working_set: false };
        self.call(|mvm| mvm.pull_snapshot(&snapshot, &request)).map(drop)
    }

    pub fn caches(&mut self) -> Result<api::CacheStats> {
        Ok(self.call(|mvm| mvm.get_caches())?.chunks)
    }

    /// Records the pages that `request` touches as the snapshot's working set.
    pub fn record(&mut self, snapshot: &str, request: &Request) -> Result<()> {
        let snapshot: Name = snapshot.parse()?;
        let request = api::RecordSnapshot {
            instance: Instance::default(),
            request: request.to_api(),
            timeout_ms: self.timeout_ms,
        };
        self.call(|mvm| mvm.record_snapshot(&snapshot, &request)).map(drop)
    }

    pub fn restore(&mut self, snapshot: &str, prefetch: Prefetch) -> Result<Restored> {
        self.restore_one(snapshot, prefetch, self.with_timeouts(Instance::default()))
    }

    /// Like `restore`, in a VMM that is not preloaded. Only restores with equal settings share
    /// preloaded VMMs, so each call has a fault timeout of its own, of over an hour.
    pub fn restore_without_preloading(&mut self, snapshot: &str) -> Result<Restored> {
        static TIMEOUT_MS: AtomicU64 = AtomicU64::new(3_600_000);
        let fault_timeout_ms = Some(TIMEOUT_MS.fetch_add(1, Relaxed));
        let instance = Instance { fault_timeout_ms, ..self.with_timeouts(Instance::default()) };
        self.restore_one(snapshot, Prefetch::Map, instance)
    }

    /// Copies a snapshot to another store, and returns the copy's name, since `snapshot` may be an
    /// id. The daemon reaches both stores with the AWS variables of this client's store.
    pub fn copy(&mut self, snapshot: &str, to: &Store) -> Result<String> {
        let snapshot: Name = snapshot.parse()?;
        let to_key = to.key.clone().unwrap_or_else(|| api::KeySource("none".to_owned()));
        let request = api::CopySnapshot { to: to.url.clone(), to_key: Some(to_key), force: false };
        Ok(self.call(|mvm| mvm.copy_snapshot(&snapshot, &request))?.name.to_string())
    }

    pub fn import_firecracker(&mut self, name: &str, state: &Path, memory: &Path) -> Result<()> {
        let name: Name = name.parse()?;
        let (state, memory) = (state.to_owned(), memory.to_owned());
        let request = api::TransferFirecracker { state, memory, parent: None, force: false };
        self.call(|mvm| mvm.import_firecracker(&name, &request)).map(drop)
    }

    pub fn has_snapshot(&mut self, snapshot: &str) -> Result<bool> {
        let snapshot: Name = snapshot.parse()?;
        match self.try_call(|mvm| mvm.get_snapshot(&snapshot))? {
            Ok(_) => Ok(true),
            Err(error) if error.code() == Some(ErrorCode::NotFound) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn remove_snapshot(&mut self, snapshot: &str) -> Result<()> {
        let snapshot: Name = snapshot.parse()?;
        self.call(|mvm| mvm.remove_snapshot(&snapshot, false)).map(drop)
    }

    /// Creates a pool, and returns once it is full.
    pub fn create_pool(
        &mut self,
        name: &str,
        snapshot: &str,
        size: usize,
        warm: Option<&Request>,
    ) -> Result<()> {
        let request = api::CreatePool {
            name: name.parse()?,
            snapshot: snapshot.parse()?,
            size: size.try_into()?,
            warm: warm.map(Request::to_api),
            timeout_ms: self.timeout_ms,
            fault_timeout_ms: None,
            prefetch: Prefetch::default(),
            wait: true,
        };
        self.call(|mvm| mvm.create_pool(&request)).map(drop)
    }

    /// Creates a service on a free port of loopback, and returns its address.
    pub fn create_service(&mut self, name: &str, snapshot: &str, port: u16) -> Result<SocketAddr> {
        let request =
            json!({"name": name, "snapshot": snapshot, "port": port, "listen": "127.0.0.1:0"});
        let request = api::CreateService {
            ready_timeout_ms: self.timeout_ms,
            ..serde_json::from_value(request)?
        };
        Ok(self.call(|mvm| mvm.create_service(&request))?.listen)
    }

    /// Returns how many VMs can be taken from a pool now.
    pub fn ready_in_pool(&mut self, pool: &str) -> Result<usize> {
        let pool: Name = pool.parse()?;
        Ok(self.call(|mvm| mvm.get_pool(&pool))?.ready)
    }

    pub fn take(&mut self, pool: &str) -> Result<api::Taken> {
        let pool: Name = pool.parse()?;
        let request = api::TakeVm { instance: Instance::default() };
        self.call(|mvm| mvm.take_from_pool(&pool, &request))
    }

    fn restore_one(
        &self,
        snapshot: &str,
        prefetch: Prefetch,
        instance: Instance,
    ) -> Result<Restored> {
        let snapshot: Name = snapshot.parse()?;
        let request = api::RestoreSnapshot { instance, prefetch, ..Default::default() };
        only_item(self.call(|mvm| mvm.restore_snapshot(&snapshot, &request))?, "VMs")
    }

    fn fork_one(&self, parent: &Name, instance: Instance) -> Result<Restored> {
        let request = api::ForkVm { instance, count: None };
        only_item(self.call(|mvm| mvm.fork_vm(parent, &request))?, "VMs")
    }

    fn with_timeouts(&self, instance: Instance) -> Instance {
        Instance {
            ready_timeout_ms: self.timeout_ms,
            fault_timeout_ms: self.timeout_ms,
            ..instance
        }
    }

    fn call<'a, T, F>(&'a self, call: impl FnOnce(&'a mvm_client::Client) -> F) -> Result<T>
    where
        F: Future<Output = mvm_client::Result<T>>,
    {
        Ok(self.try_call(call)??)
    }

    /// Runs one call on this thread. The outer error is an interruption or the wait's limit.
    fn try_call<'a, F: Future>(
        &'a self,
        call: impl FnOnce(&'a mvm_client::Client) -> F,
    ) -> Result<F::Output> {
        let deadline = self.wait_limit.start();
        self.client.call(|mvm| async move {
            let mut reply = pin!(call(mvm));
            loop {
                // A failed check takes effect after one more interval, so that the request is sent
                // even after an interruption. That is how VMs get stopped while the run unwinds.
                let checked = deadline.check();
                let polled = tokio::time::timeout(CHECK_INTERVAL, &mut reply).await;
                checked?;
                if let Ok(reply) = polled {
                    return anyhow::Ok(reply);
                }
            }
        })
    }
}

fn snapshot_request(vm: &Name, name: &str) -> Result<api::CreateSnapshot> {
    let labels = api::Labels::default();
    Ok(api::CreateSnapshot {
        vm: vm.clone(),
        name: name.parse()?,
        stop: false,
        force: false,
        labels,
    })
}

fn only_item<T>(items: Vec<T>, what: &str) -> Result<T> {
    let [item] = <[T; 1]>::try_from(items)
        .map_err(|items| anyhow!("the daemon's reply has {} {what}, not one", items.len()))?;
    Ok(item)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::net::UnixListener;
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    use mvm_client::Endpoint;

    use super::*;

    #[test]
    fn a_call_to_a_silent_daemon_is_sent_and_ends_at_an_interruption_or_the_limit() {
        let interrupted = WaitLimit::new(Duration::from_secs(600), Arc::new(AtomicBool::new(true)));
        let short = WaitLimit::new(Duration::from_millis(1), Arc::default());
        for (wait_limit, expected) in [(interrupted, "interrupted"), (short, "--timeout")] {
            let folder = tempfile::tempdir().unwrap();
            let socket = folder.path().join("socket");
            let listener = UnixListener::bind(&socket).unwrap();
            let settings = mvm_client::Client::new(Endpoint::unix(socket));
            let mut client = Client::connect(&settings, wait_limit, Duration::ZERO).unwrap();
            let error = client.stop(&"vm".parse().unwrap()).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
            let mut received = BufReader::new(listener.accept().unwrap().0).lines();
            assert_eq!(received.next().unwrap().unwrap(), "DELETE /v1/vms/vm HTTP/1.1");
        }
    }
}

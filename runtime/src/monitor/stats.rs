//! Measures what VMs use, from their processes and their VMMs' counters. No guest is asked.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join_all;
use mvm_api::{IoStats, VmStats, precise_timestamp};
use mvm_vmm::Usage;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::error::Result;
use crate::memory::own_and_shared_by_vmm;
use crate::process::cpu_time;
use crate::vm::VmView;
use crate::vmm::VmmProcess;

/// How long a reading waits for a VMM, which does not answer while a capture holds its devices.
const USAGE_TIMEOUT: Duration = Duration::from_millis(500);

/// Takes one reading after another, and remembers what the next one needs.
#[derive(Default)]
pub struct StatsSampler {
    /// By the pid of the VMM.
    previous: HashMap<u32, Reading>,
}

struct Reading {
    vmm: VmmProcess,
    taken: Instant,
    cpu: Duration,
    io: Option<IoStats>,
    /// A call that the VMM has not answered yet. Another would only block one more of its threads.
    unanswered: Option<JoinHandle<Result<Usage>>>,
}

impl StatsSampler {
    /// Reads those of `vms` that have a process. A process is left out of its first reading, since
    /// its use of the CPU needs two.
    pub async fn sample(&mut self, vms: &[VmView]) -> Vec<VmStats> {
        let mut previous = std::mem::take(&mut self.previous);
        let readings = vms.iter().filter_map(|vm| {
            let vmm = vm.state.vmm()?;
            Some(read(vm, vmm, previous.remove(&vmm.pid()).filter(|it| it.vmm == *vmm)))
        });
        let mut all = Vec::new();
        for (reading, stats) in join_all(readings).await.into_iter().flatten() {
            self.previous.insert(reading.vmm.pid(), reading);
            all.extend(stats);
        }
        all
    }
}

async fn read(
    vm: &VmView,
    vmm: &VmmProcess,
    mut previous: Option<Reading>,
) -> Option<(Reading, Option<VmStats>)> {
    let (pid, source) = (vmm.pid(), &vm.record.source);
    let (taken, time, cpu) = (Instant::now(), SystemTime::now(), cpu_time(pid)?);
    let (used, shared) = own_and_shared_by_vmm(pid, source.is_clone());
    // After its end, the pid may be another process's.
    if vmm.exit().is_some() {
        return None;
    }
    let mut call = previous.as_mut().and_then(|it| it.unanswered.take()).unwrap_or_else(|| {
        let vmm = vmm.clone();
        tokio::spawn(async move { vmm.call("measure", |vmm| vmm.usage()).await })
    });
    let answer = timeout(USAGE_TIMEOUT, &mut call).await;
    let io = match &answer {
        Ok(Ok(Ok(usage))) => Some(totals(usage)),
        _ => previous.as_ref().and_then(|it| it.io),
    };
    let stats = previous.map(|previous| {
        let cores = cpu.saturating_sub(previous.cpu).div_duration_f64(taken - previous.taken);
        VmStats {
            name: vm.name.clone(),
            time: precise_timestamp(time),
            cpu_percent: (cores * 10_000.0).round() / 100.0,
            cpu_ms: cpu.as_millis().try_into().unwrap_or(u64::MAX),
            memory_used_bytes: used,
            memory_shared_bytes: shared,
            memory_bytes: source.layout.config.memory_bytes(),
            io,
        }
    });
    let unanswered = answer.is_err().then_some(call);
    Some((Reading { vmm: vmm.clone(), taken, cpu, io, unanswered }, stats))
}

fn totals(Usage { disks, network: [received, sent], .. }: &Usage) -> IoStats {
    let sum = |direction: usize| {
        disks.iter().fold(0, |sum: u64, disk| sum.saturating_add(disk[direction].bytes))
    };
    IoStats {
        net_received_bytes: received.bytes,
        net_sent_bytes: sent.bytes,
        disk_read_bytes: sum(0),
        disk_written_bytes: sum(1),
    }
}

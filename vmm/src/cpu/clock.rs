//! Keeps kvmclock in step with the TSC across a snapshot.
//!
//! The two clocks are read and set by separate ioctls, and the thread may lose its core in between.
//! Linux compares them, and stops using the TSC if they differ by half a millisecond. So a snapshot
//! holds the value that kvmclock had at the first vCPU's saved TSC. The other vCPUs' TSCs are
//! aligned with the first.

use kvm_bindings::kvm_clock_data;

use super::{Vcpu, VcpuState, msr};
use crate::error::{Context, Result};

/// The largest error between the two clocks that needs no further attempt.
const TOLERANCE_NS: i64 = 100_000;
/// The most by which the clock is set ahead to make up for the ioctl's delay. The ioctl never takes
/// this long unless the thread is preempted.
const LONGEST_LEAD_NS: i64 = 300_000;
const ATTEMPTS: usize = 10;

/// A reference point in time: the instant at which a vCPU's TSC had its saved value.
pub(crate) struct TscReference<'a> {
    vcpu: &'a Vcpu,
    tsc: u64,
    khz: u32,
}

impl<'a> TscReference<'a> {
    pub fn new(vcpu: &'a Vcpu, saved: &VcpuState, khz: u32) -> Self {
        let tsc = saved.msr(msr::TSC).unwrap_or(0);
        Self { vcpu, tsc, khz }
    }

    /// What kvmclock read at the reference point. Of several measurements, the quickest is used.
    pub fn clock_ns(&self) -> Result<u64> {
        let mut best = (i64::MAX, 0);
        for _ in 0..ATTEMPTS {
            let before = self.elapsed_ns()?;
            let clock = self.vcpu.vm.fd.get_clock().context("read the clock")?.clock;
            let after = self.elapsed_ns()?;
            best = best.min((
                after.saturating_sub(before),
                clock.wrapping_sub_signed(before.midpoint(after)),
            ));
            if best.0 < TOLERANCE_NS {
                break;
            }
        }
        Ok(best.1)
    }

    /// Sets kvmclock as if it had read `wanted` at the reference point.
    pub fn set_clock_ns(&self, wanted: u64) -> Result<()> {
        let mut lead = 0;
        for _ in 0..ATTEMPTS {
            let clock = wanted.wrapping_add_signed(self.elapsed_ns()?.saturating_add(lead));
            // With KVM_CLOCK_REALTIME among the flags, the guest's monotonic time would leap by the
            // snapshot's age.
            let data = kvm_clock_data { clock, ..Default::default() };
            self.vcpu.vm.fd.set_clock(&data).context("restore the clock")?;
            let late = wanted.wrapping_sub(self.clock_ns()?).cast_signed();
            if late.saturating_abs() < TOLERANCE_NS {
                break;
            }
            lead = lead.saturating_add(late).clamp(0, LONGEST_LEAD_NS);
        }
        Ok(())
    }

    /// The time since the reference point, by the vCPU's TSC.
    fn elapsed_ns(&self) -> Result<i64> {
        let ticks = msr::get(&self.vcpu.fd, &[msr::TSC])?[0].1.wrapping_sub(self.tsc).cast_signed();
        Ok(ticks.saturating_mul(1_000_000) / i64::from(self.khz.max(1)))
    }
}

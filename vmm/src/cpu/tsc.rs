//! Restores the vCPUs' time stamp counters so that they agree to the tick.
//!
//! A guest's clock goes backwards if a task moves to a vCPU whose TSC is behind. KVM gives a vCPU
//! the same TSC offset as the vCPU that was written before it, but only if the new value is within
//! one second of what that vCPU's TSC reads by then.

use std::time::{Duration, Instant};

use super::{Vcpu, VcpuState, msr};
use crate::error::Result;

/// All writes must fall within this time, which is well inside KVM's second.
const WINDOW: Duration = Duration::from_millis(500);

/// Restores each vCPU's TSC and TSC deadline.
///
/// Call it after [`Vcpu::restore`] of every vCPU, for two reasons. That call can wait for guest
/// pages, which would spread the writes here too far apart. It also restores the APIC, without
/// whose timer mode KVM drops a TSC deadline.
pub(crate) fn restore_tscs(vcpus: &[Vcpu], saved: &[VcpuState]) -> Result<()> {
    let Some(first) = saved.first() else { return Ok(()) };
    // The saved TSCs were read one after another, so only the first is used. If the guest itself
    // has set a vCPU's TSC apart, the CPU has recorded the difference in IA32_TSC_ADJUST.
    let adjustment = |state: &VcpuState| state.msr(msr::TSC_ADJUST).unwrap_or(0);
    let base = first.msr(msr::TSC).unwrap_or(0).wrapping_sub(adjustment(first));
    let tsc = |state| base.wrapping_add(adjustment(state));
    let mut vcpus: Vec<_> = vcpus.iter().zip(saved).collect();
    // KVM compares each write with the one before, so equal values must follow each other.
    vcpus.sort_by_key(|&(_, state)| tsc(state));

    within_window(|| {
        vcpus.iter().try_for_each(|&(vcpu, state)| msr::set(&vcpu.fd, &[(msr::TSC, tsc(state))]))
    })?;
    for (vcpu, state) in vcpus {
        let Some(deadline) = state.msr(msr::TSC_DEADLINE) else { continue };
        // Zero means that the timer is off. But it may have fired with its interrupt not yet in the
        // saved APIC. A spurious tick is harmless, and a lost one stops the guest's timers for good.
        let deadline = if deadline == 0 { tsc(state) } else { deadline };
        msr::set(&vcpu.fd, &[(msr::TSC_DEADLINE, deadline)])?;
    }
    Ok(())
}

/// Repeats `write` until it ends in time, since this thread can lose its core between two vCPUs.
fn within_window(mut write: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        let began = Instant::now();
        write()?;
        if began.elapsed() < WINDOW {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_that_were_held_up_are_made_again() {
        let mut rounds = 0;
        let write = || {
            rounds += 1;
            if rounds == 1 {
                std::thread::sleep(WINDOW);
            }
            Ok(())
        };
        within_window(write).unwrap();
        assert!(rounds > 1);
    }
}

//! The limits by which a service starts and stops VMs.

use std::time::Duration;

use mvm_api::{MAX_CONCURRENCY, MAX_COUNT, MAX_QUEUE, Scaling};
use mvm_runtime::{duration, optional_duration};

use crate::error::{Error, Result};

/// A [`Scaling`] that has been checked, in the types that the scheduler works with.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub concurrency: usize,
    pub max_vms: usize,
    pub queue: usize,
    pub requests_per_vm: u64,
    pub idle_timeout: Duration,
    pub queue_timeout: Duration,
    pub response_timeout: Duration,
    pub max_age: Option<Duration>,
}

impl Rules {
    pub fn new(scaling: &Scaling) -> Result<Self> {
        let within = |name, value: u32, least: u32, most: u32| {
            let problem = || Error::Invalid(format!("{name} must lie between {least} and {most}"));
            (least..=most).contains(&value).then_some(value as usize).ok_or_else(problem)
        };
        within("pool", scaling.pool, 0, MAX_COUNT)?;
        if scaling.requests_per_vm == Some(0) {
            return Err(Error::Invalid("requests_per_vm must be at least 1".to_owned()));
        }
        Ok(Self {
            concurrency: within("concurrency", scaling.concurrency, 1, MAX_CONCURRENCY)?,
            max_vms: within("max_vms", scaling.max_vms, 1, MAX_COUNT)?,
            queue: within("queue", scaling.queue, 0, MAX_QUEUE)?,
            requests_per_vm: scaling.requests_per_vm.unwrap_or(u64::MAX),
            idle_timeout: duration("idle_timeout_ms", scaling.idle_timeout_ms)?,
            queue_timeout: duration("queue_timeout_ms", scaling.queue_timeout_ms)?,
            response_timeout: duration("response_timeout_ms", scaling.response_timeout_ms)?,
            max_age: optional_duration("max_age_ms", scaling.max_age_ms)?,
        })
    }

    /// How many requests a VM that has just started can take at once.
    pub fn room_in_new_vm(&self) -> usize {
        self.concurrency.min(self.requests_per_vm.try_into().unwrap_or(usize::MAX))
    }
}

//! `mvm bench density`: measures the memory that each clone adds to the base that all clones share.
//!
//! Each clone is a sample, so the mean is the total memory, less the base, divided by the number of
//! clones. Memory does not depend on what ran before, so there is no warm-up round.

use anyhow::{Context, Result};
use mvm_api::Prefetch;

use super::starts::{FirecrackerBaseline, bytes_per_clone};
use crate::memory::{self, Usage};
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n};

pub fn run(session: &Session, count: usize) -> Result<Samples> {
    let snapshot = session.prepare()?;
    let mut samples = Samples::default();
    let needed = bytes_per_clone(session, &snapshot, Prefetch::Map)? * count as u64;
    if samples.or_skip("*/*", memory::check_room(format_args!("{count} clones"), needed)).is_none()
    {
        return Ok(samples);
    }
    let baseline = FirecrackerBaseline::prepare(session)?;
    for _ in 0..session.runs {
        sample_mvm(session, &snapshot, count, &mut samples)?;
        baseline
            .iter()
            .try_for_each(|baseline| sample_firecracker(session, baseline, count, &mut samples))?;
    }
    Ok(samples)
}

/// Measures mvm's clones. A clone costs its VMM's PSS, plus an equal share of the daemon's and the
/// handler's. Shared memory is left out, because it is the base, which is counted once by its
/// allocated size.
fn sample_mvm(
    session: &Session,
    snapshot: &str,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    print_status(format_args!("Restoring {count} clones"));
    let daemon = session.daemon()?;
    daemon.allow_any_oversubscription()?;
    session.settle()?;
    let vms = in_batches(count, session.concurrency, |size| {
        concurrently(&mut make_n(size, || daemon.connect(&session.store))?, |client| {
            let vm = client.restore(snapshot, Prefetch::Map)?;
            session.check(&client.ask(&vm.name, &session.request)?)?;
            Ok((vm.pid, client.paging(&vm.name)?))
        })
    })?;
    session.settle()?;

    let handler = vms.iter().find_map(|(_, paging)| paging.as_ref()?.handler_pid);
    let handler = handler.context("the daemon names no page handler")?;
    let base = memory::bases_of(handler)?;
    let helpers = [Usage::of(daemon.pid())?, Usage::of(handler)?];
    let own = |usage: &Usage| usage.anonymous + usage.files;
    let helpers_own: u64 = helpers.iter().map(own).sum();
    let helpers_tables: u64 = helpers.iter().map(|usage| usage.page_tables).sum();
    let with_part = |bytes: u64, common: u64| bytes as f64 + common as f64 / count as f64;
    let case = Case::mvm("clone");
    for (pid, paging) in vms {
        let usage = Usage::of(pid)?;
        let mut sample = Sample::new(with_part(own(&usage), helpers_own));
        sample.count("base_bytes", base);
        sample.count("service_and_handler_bytes", helpers_own);
        sample.count("faults", paging.map(|paging| paging.faults));
        samples.add(&case, Measure::Memory, sample);
        let tables = Sample::new(with_part(usage.page_tables, helpers_tables));
        samples.add(&case, Measure::PageTables, tables);
    }
    Ok(())
}

/// Measures Firecracker's clones. A clone costs its anonymous PSS. All file mappings count as the
/// base: the memory file and, in Firecracker's favour, its executable too.
fn sample_firecracker(
    session: &Session,
    baseline: &FirecrackerBaseline,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    print_status(format_args!("Restoring {count} clones with Firecracker"));
    session.evict_if_cold(baseline.snapshot.folder())?;
    let vms = in_batches(count, session.concurrency, |size| {
        let mut vms = make_n(size, || baseline.firecracker.spawn())?;
        concurrently(&mut vms, |vm| {
            vm.load(&baseline.snapshot)?;
            session.check(&vm.ask(&session.request)?)
        })?;
        Ok(vms)
    })?;
    session.settle()?;

    let usages: Vec<Usage> = vms.iter().map(|vm| Usage::of(vm.pid())).collect::<Result<_>>()?;
    let base: u64 = usages.iter().map(|usage| usage.files + usage.shared_memory).sum();
    let case = Case::firecracker("file");
    for usage in usages {
        let mut sample = Sample::new(usage.anonymous as f64);
        sample.count("base_bytes", base);
        samples.add(&case, Measure::Memory, sample);
        samples.add(&case, Measure::PageTables, Sample::new(usage.page_tables as f64));
    }
    Ok(())
}

/// Collects `count` items, asking `make` for at most `size` at a time.
fn in_batches<T>(
    count: usize,
    size: usize,
    mut make: impl FnMut(usize) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while items.len() < count {
        items.extend(make(size.min(count - items.len()))?);
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_batch_is_what_remains() {
        let sizes = in_batches(7, 3, |size| Ok(vec![size; size])).unwrap();
        assert_eq!(sizes, [3, 3, 3, 3, 3, 3, 1]);
    }
}

//! `mvm bench store`: times list, garbage collection and create against the number of snapshots in
//! the store.

use anyhow::Result;

use crate::mvm::Store;
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::timed;

pub fn run(session: &Session, counts: &[usize]) -> Result<Samples> {
    let (daemon, mut stores) = (session.daemon()?, Vec::new());
    for (position, &count) in counts.iter().enumerate() {
        print_status(format_args!("Making {count} snapshots"));
        let vm = session.launch(&mut daemon.connect(&session.store)?)?;
        let mut client =
            daemon.connect(&Store::local(&session.folder().join(format!("store-{position}")))?)?;
        (0..count).try_for_each(|number| client.snapshot(&vm, &format!("s{number}")).map(drop))?;
        stores.push((count, client, vm));
    }
    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        for (count, client, vm) in &mut stores {
            session.check(&client.ask(vm, &session.request)?)?;
            session.settle()?;
            // Replace the last snapshot rather than remove it first, since the new one builds on it.
            let create = timed(|| client.replace_snapshot(vm, "newest"))?.1;
            let (list, gc) =
                (timed(|| client.list_snapshots())?.1, timed(|| client.collect_garbage())?.1);
            for (operation, took) in [("list", list), ("gc", gc), ("create", create)] {
                let case = Case::mvm(&format!("{operation}-{count}"));
                samples.add(
                    &case.against(&format!("{operation}-{}", counts[0])),
                    Measure::Total,
                    Sample::new(took),
                );
            }
        }
        Ok(())
    })?;
    Ok(samples)
}

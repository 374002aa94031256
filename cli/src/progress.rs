//! The progress bar of a slow call to the daemon.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mvm_client::{Client, Progress};
use parking_lot::Mutex;

use crate::output;

const TEMPLATE: &str = "{prefix} {wide_bar} {bytes}/{total_bytes} {elapsed}";
/// The least time between two warnings that the daemon is waiting to retry a server.
const WAIT_WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Returns a client whose slow calls draw a bar, if standard error is a terminal. The bar is
/// cleared when that client is dropped, so drop the client before printing the call's result.
pub fn with_bar(client: &Client, label: &'static str) -> Client {
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_prefix(label);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    let next_warning = Mutex::new(Instant::now());
    client.with_progress(move |Progress { done_bytes, total_bytes, waiting }| {
        let mut next_warning = next_warning.lock();
        if let Some(cause) = waiting.filter(|_| Instant::now() >= *next_warning) {
            *next_warning = Instant::now() + WAIT_WARNING_INTERVAL;
            bar.suspend(|| output::warn(format!("waiting to try again: {cause}")));
        }
        bar.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(done_bytes.min(total_bytes));
        });
    })
}

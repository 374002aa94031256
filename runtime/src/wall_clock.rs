//! Waits by the wall clock, in which users give times.

use std::time::SystemTime;

/// Sleeps until the wall clock shows `time`, or for ever without one.
pub(crate) async fn sleep_until_time(time: Option<SystemTime>) {
    let Some(time) = time else { return std::future::pending().await };
    tokio::time::sleep(time.duration_since(SystemTime::now()).unwrap_or_default()).await;
}

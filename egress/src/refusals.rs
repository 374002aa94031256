//! Reports what the rules have refused, at a rate that a guest cannot drive up.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use mvm_wire::stream::printable;
use parking_lot::Mutex;

/// Within one window, each refusal is reported once, and at most so many different ones.
const WINDOW: Duration = Duration::from_secs(10);
const MAX_IN_WINDOW: usize = 20;
const MAX_DESTINATION: usize = 260;

/// Something that a guest was not allowed to reach.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub reason: Reason,
    /// A name or an address, with its port if it has one.
    pub destination: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    /// A packet for an address that is not allowed.
    Address,
    /// A DNS query for a name that is not allowed.
    Dns,
    /// A connection to the proxy with no server name, or with one that is not allowed.
    ServerName,
    /// An allowed name whose addresses are all closed, such as private ones.
    ResolvedAddress,
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Address => "address",
            Self::Dns => "dns",
            Self::ServerName => "server_name",
            Self::ResolvedAddress => "resolved_address",
        })
    }
}

pub(crate) struct Refusals {
    report: Box<dyn Fn(Refusal) + Send + Sync>,
    /// When the current window began, and what has been reported in it.
    window: Mutex<(Instant, HashSet<Refusal>)>,
}

impl Refusals {
    pub fn new(report: impl Fn(Refusal) + Send + Sync + 'static) -> Self {
        Self { report: Box::new(report), window: Mutex::new((Instant::now(), HashSet::new())) }
    }

    pub fn note(&self, reason: Reason, destination: impl Display) {
        let (began, reported) = &mut *self.window.lock();
        if began.elapsed() > WINDOW {
            (*began, *reported) = (Instant::now(), HashSet::new());
        }
        if reported.len() < MAX_IN_WINDOW {
            let destination = printable(&format!("{:.MAX_DESTINATION$}", destination.to_string()));
            let refusal = Refusal { reason, destination };
            if reported.insert(refusal.clone()) {
                (self.report)(refusal);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_flood_of_refusals_gives_few_reports_and_no_repeats() {
        let (sender, reports) = mpsc::channel();
        let refusals = Refusals::new(move |it| sender.send(it.destination).unwrap());
        (0..1000).for_each(|number| refusals.note(Reason::Dns, number / 2));
        let expected = Vec::from_iter((0..MAX_IN_WINDOW).map(|number| number.to_string()));
        assert_eq!(Vec::from_iter(reports.try_iter()), expected);
    }
}

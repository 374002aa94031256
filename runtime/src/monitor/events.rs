//! The history of this daemon's events, and the readers that follow it.
//!
//! A reader is only a position in the history. So a slow reader costs no memory, and holds up no VM.

use std::collections::{BTreeMap, VecDeque};
use std::time::SystemTime;

use mvm_api::{EventAction, EventSubject, HostEvent, Labels, Name, TimeRange, precise_timestamp};
use tokio::sync::watch;

use super::EventFilter;
use crate::wall_clock::sleep_until_time;

/// The history keeps the latest events, up to so many, and up to so many bytes of labels and
/// attributes.
const MAX_EVENTS: usize = 8192;
const MAX_BYTES: usize = 8 << 20;
/// The most events that a reader copies at once.
const BATCH: usize = 64;

/// Takes this daemon's events.
#[derive(Default)]
pub struct Events(watch::Sender<History>);

#[derive(Default)]
struct History {
    events: VecDeque<(SystemTime, HostEvent)>,
    bytes: usize,
    /// How many events have been dropped from the front, and the time of the last of them.
    dropped: usize,
    last_dropped: Option<SystemTime>,
}

/// One reader of the events.
pub struct Subscription {
    history: watch::Receiver<History>,
    /// The number of the next event to read, among all that this daemon has had.
    next: usize,
    times: TimeRange,
    filter: EventFilter,
}

impl Events {
    /// Adds an event. It never waits.
    pub fn emit(
        &self,
        subject: EventSubject,
        action: EventAction,
        name: &Name,
        labels: Labels,
        attributes: BTreeMap<String, String>,
    ) {
        self.0.send_modify(|history| {
            // The time is taken under the lock, so that the history is in its order.
            let (now, name) = (SystemTime::now(), Some(name.clone()));
            let time = precise_timestamp(now);
            history.push(now, HostEvent { time, subject, action, name, labels, attributes });
        });
    }

    /// Begins to read. Without any time, the reader gets only the events from now on.
    pub fn subscribe(&self, times: TimeRange, filter: EventFilter) -> Subscription {
        let history = self.0.borrow();
        let next = match (times.since, times.until) {
            (None, None) => history.dropped + history.events.len(),
            // The last dropped event stands for all that the reader has missed.
            (Some(since), _) if history.last_dropped >= Some(since) => history.dropped - 1,
            _ => history.dropped,
        };
        drop(history);
        Subscription { history: self.0.subscribe(), next, times, filter }
    }
}

impl History {
    fn push(&mut self, time: SystemTime, event: HostEvent) {
        self.bytes += size(&event);
        self.events.push_back((time, event));
        while (self.events.len() > MAX_EVENTS || self.bytes > MAX_BYTES)
            && let Some((time, oldest)) = self.events.pop_front()
        {
            self.bytes -= size(&oldest);
            (self.dropped, self.last_dropped) = (self.dropped + 1, Some(time));
        }
    }
}

fn size(event: &HostEvent) -> usize {
    event.labels.0.iter().chain(&event.attributes).map(|(key, value)| key.len() + value.len()).sum()
}

impl Subscription {
    /// Waits for more events. Returns `None` once the time `until` has passed, and all are read.
    pub async fn next(&mut self) -> Option<Vec<HostEvent>> {
        loop {
            let is_over = self.times.until.is_some_and(|until| until <= SystemTime::now());
            let events = self.take();
            if !events.is_empty() {
                return Some(events);
            } else if is_over {
                return None;
            }
            tokio::select! {
                changed = self.history.changed() => changed.ok()?,
                () = sleep_until_time(self.times.until) => {}
            }
        }
    }

    fn take(&mut self) -> Vec<HostEvent> {
        let history = self.history.borrow_and_update();
        if let Some(time) = history.last_dropped.filter(|_| self.next < history.dropped) {
            self.next = history.dropped;
            return vec![missed(time)];
        }
        let mut events = Vec::new();
        for (time, event) in history.events.range(self.next - history.dropped..) {
            self.next += 1;
            if self.times.contains(*time) && self.filter.matches(event) {
                events.push(event.clone());
            }
            if events.len() == BATCH {
                break;
            }
        }
        events
    }
}

/// Tells a reader that events up to `time` are gone. It passes every filter.
fn missed(time: SystemTime) -> HostEvent {
    HostEvent {
        time: precise_timestamp(time),
        subject: EventSubject::Daemon,
        action: EventAction::Missed,
        name: None,
        labels: Labels::default(),
        attributes: BTreeMap::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn emit(events: &Events, number: usize, label: &str) {
        let (name, labels) = (number.to_string(), [("key".to_owned(), label.to_owned())]);
        let (name, labels) = (name.parse().unwrap(), Labels(labels.into()));
        events.emit(EventSubject::Vm, EventAction::Start, &name, labels, BTreeMap::new());
    }

    #[tokio::test]
    async fn a_reader_that_falls_behind_the_history_is_told_and_goes_on_with_what_is_left() {
        let events = Events::default();
        let mut slow = events.subscribe(TimeRange::default(), EventFilter::default());
        (0..MAX_EVENTS + 3).for_each(|number| emit(&events, number, ""));
        let since_ever = TimeRange { since: Some(SystemTime::UNIX_EPOCH), until: None };
        for reader in [&mut slow, &mut events.subscribe(since_ever, EventFilter::default())] {
            assert_eq!(reader.next().await.unwrap()[0].action, EventAction::Missed);
            assert_eq!(reader.next().await.unwrap()[0].name, "3".parse().ok());
        }
        let mut late = events.subscribe(TimeRange::default(), EventFilter::default());
        emit(&events, 0, "");
        assert_eq!(late.next().await.unwrap().len(), 1);
    }

    #[test]
    fn large_labels_shorten_the_history() {
        let (events, label) = (Events::default(), "x".repeat(64 << 10));
        (0..200).for_each(|number| emit(&events, number, &label));
        assert_eq!(events.0.borrow().events.len(), 127);
    }
}

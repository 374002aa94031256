//! The clients that have written to a published UDP port, by the numbers that the guest knows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::socket::Endpoints;

/// The most clients of one port. A further client takes the place of the one that has been silent
/// for longest.
const MAX_FLOWS: usize = 1024;
/// After so long without a datagram in either direction, the guest can no longer write to a client.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The table of flows. A flow is one client's exchange with one of the host's addresses.
#[derive(Default)]
pub(super) struct Flows {
    numbers: HashMap<Endpoints, u32>,
    /// Each flow's addresses, and when it last carried a datagram.
    flows: HashMap<u32, (Endpoints, Instant)>,
    last_number: u32,
}

impl Flows {
    /// The flow of a datagram that a client has sent. A new flow gets a number that no recent flow
    /// had, so a late answer never reaches another client.
    pub fn number_of(&mut self, endpoints: Endpoints, now: Instant) -> u32 {
        let number = self.numbers.get(&endpoints).copied().unwrap_or_else(|| self.add(endpoints));
        self.flows.insert(number, (endpoints, now));
        number
    }

    /// Where the guest's datagram on flow `number` goes, if it goes anywhere.
    pub fn endpoints_of(&mut self, number: u32, now: Instant) -> Option<Endpoints> {
        let (endpoints, used) = self.flows.get_mut(&number)?;
        (now.duration_since(*used) < IDLE_TIMEOUT).then(|| {
            *used = now;
            *endpoints
        })
    }

    fn add(&mut self, endpoints: Endpoints) -> u32 {
        if self.flows.len() == MAX_FLOWS
            && let Some((&number, &(old, _))) = self.flows.iter().min_by_key(|(_, flow)| flow.1)
        {
            self.flows.remove(&number);
            self.numbers.remove(&old);
        }
        loop {
            self.last_number = self.last_number.wrapping_add(1);
            if !self.flows.contains_key(&self.last_number) {
                self.numbers.insert(endpoints, self.last_number);
                return self.last_number;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_forgets_the_client_that_was_silent_for_longest_and_any_that_is_idle() {
        let client = |port| Endpoints { client: ([127, 0, 0, 1], port).into(), local: None };
        let (mut flows, began) = (Flows::default(), Instant::now());
        let at = |millis: u16| began + Duration::from_millis(millis.into());
        let numbers: Vec<u32> = (0..1024).map(|it| flows.number_of(client(it), at(it))).collect();
        assert_eq!(flows.number_of(client(0), at(2000)), numbers[0]);
        assert!(!numbers.contains(&flows.number_of(client(5000), at(2001))));
        assert_eq!((flows.flows.len(), flows.numbers.len()), (MAX_FLOWS, MAX_FLOWS));
        assert_eq!(flows.endpoints_of(numbers[1], at(2002)), None);
        assert_eq!(flows.endpoints_of(numbers[0], at(2002)), Some(client(0)));
        assert_eq!(flows.endpoints_of(numbers[0], at(2002) + IDLE_TIMEOUT), None);
    }
}

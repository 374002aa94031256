use mvm_api::Scaling;

use super::*;

/// Carries the actions out by hand. VMs and requests are numbers, from 0.
struct Fixture {
    scheduler: Scheduler<usize, usize>,
    now: Instant,
    counts: (usize, usize),
    starting: VecDeque<Generation>,
    /// Each request's VM.
    granted: BTreeMap<usize, (Id, usize)>,
    refused: Vec<(usize, Refusal)>,
    stopped: Vec<usize>,
}

impl Fixture {
    fn new(scaling: Scaling) -> Self {
        let (counts, starting, granted, refused, stopped) = Default::default();
        let scheduler = Scheduler::new(Rules::new(&scaling).unwrap());
        Self { scheduler, now: Instant::now(), counts, starting, granted, refused, stopped }
    }

    fn settle(&mut self) {
        for action in self.scheduler.settle(self.now) {
            match action {
                Action::Grant(request, id, vm) => drop(self.granted.insert(request, (id, vm))),
                Action::Refuse(request, why) => self.refused.push((request, why)),
                Action::Start(generation) => self.starting.push_back(generation),
                Action::Stop(vm) => {
                    self.stopped.push(vm);
                    self.scheduler.stopped();
                    self.settle();
                }
            }
        }
    }

    fn request(&mut self) -> Result<Id, Refusal> {
        let id = self.scheduler.admit(self.counts.1, true)?;
        self.counts.1 += 1;
        self.settle();
        Ok(id)
    }

    fn requests(&mut self, count: usize) {
        (0..count).for_each(|_| assert!(self.request().is_ok()));
    }

    fn start_all(&mut self) {
        while let Some(generation) = self.starting.pop_front() {
            self.scheduler.started(self.counts.0, generation, self.now);
            self.counts.0 += 1;
            self.settle();
        }
    }

    fn fail_one(&mut self) {
        self.scheduler.failed(self.starting.pop_front().unwrap(), Refusal::StartFailed, self.now);
        self.settle();
    }

    /// Returns the VM that it had.
    fn finish(&mut self, request: usize) -> usize {
        let (id, vm) = self.granted.remove(&request).unwrap();
        self.scheduler.release(id, self.now);
        self.settle();
        vm
    }

    fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while let Some(deadline) = self.scheduler.deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.settle();
        }
        self.now = end;
    }
}

#[test]
fn a_trickle_stays_on_one_vm_and_the_others_stop_after_their_idle_time() {
    let mut fixture = Fixture::new(Scaling { idle_timeout_ms: 1000, ..Scaling::default() });
    fixture.requests(3);
    fixture.start_all();
    for request in [0, 2, 1] {
        fixture.wait(1);
        fixture.finish(request);
    }
    for request in 3..8 {
        fixture.wait(300);
        fixture.requests(1);
        assert_eq!(fixture.finish(request), 1);
    }
    assert_eq!(fixture.stopped, [0, 2]);
    fixture.wait(999);
    assert_eq!(fixture.scheduler.load().vms, 1);
    fixture.wait(1);
    assert_eq!((fixture.scheduler.load(), fixture.scheduler.deadline()), (Load::default(), None));
}

#[test]
fn the_queue_holds_its_number_beyond_the_maximum_and_is_served_in_order() {
    let mut fixture =
        Fixture::new(Scaling { max_vms: 2, concurrency: 3, queue: 2, ..Scaling::default() });
    fixture.requests(7);
    let last = fixture.request().unwrap();
    assert_eq!((fixture.request(), fixture.starting.len()), (Err(Refusal::QueueFull), 2));
    fixture.start_all();
    assert_eq!(fixture.scheduler.load(), Load { vms: 2, active: 6, waiting: 2 });
    assert_eq!(fixture.request(), Err(Refusal::QueueFull));
    fixture.scheduler.withdraw(last);
    fixture.requests(1);
    let vm = fixture.finish(4);
    assert_eq!((fixture.granted[&6].1, fixture.granted.contains_key(&8)), (vm, false));
    fixture.finish(0);
    assert!(fixture.granted.contains_key(&8) && !fixture.granted.contains_key(&7));
}

#[test]
fn a_vm_gets_no_more_than_its_number_of_requests() {
    for limit in [1, 3] {
        let scaling = Scaling {
            requests_per_vm: Some(limit),
            concurrency: 2,
            max_vms: 2,
            ..Scaling::default()
        };
        let (mut fixture, mut served) = (Fixture::new(scaling), BTreeMap::<usize, u64>::new());
        fixture.requests(30);
        for request in 0..30 {
            fixture.start_all();
            assert!(fixture.scheduler.load().vms <= 2);
            *served.entry(fixture.finish(request)).or_default() += 1;
        }
        assert_eq!(served.values().max(), Some(&limit));
        assert!(served.iter().all(|(vm, &count)| (count == limit) == fixture.stopped.contains(vm)));
    }
}

#[test]
fn an_old_vm_finishes_its_request_and_gets_no_other() {
    let mut fixture =
        Fixture::new(Scaling { max_age_ms: Some(500), concurrency: 9, ..Scaling::default() });
    fixture.requests(1);
    fixture.start_all();
    fixture.wait(500);
    fixture.requests(1);
    fixture.start_all();
    assert_eq!((fixture.finish(1), fixture.stopped.len()), (1, 0));
    assert_eq!((fixture.finish(0), &fixture.stopped[..]), (0, &[0][..]));
    fixture.wait(500);
    assert_eq!(fixture.stopped, [0, 1]);
}

#[test]
fn after_a_switch_no_request_goes_to_an_earlier_vm_or_waits_for_one() {
    let mut fixture = Fixture::new(Scaling { max_vms: 2, ..Scaling::default() });
    fixture.requests(1);
    fixture.start_all();
    fixture.requests(2);
    fixture.scheduler.switch_generation();
    fixture.settle();
    fixture.start_all();
    assert_eq!(fixture.stopped, [1]);
    assert_eq!([1, 2, 0].map(|request| fixture.finish(request)), [2, 3, 0]);
    assert_eq!((fixture.stopped, fixture.refused), (vec![1, 0], vec![]));
}

#[test]
fn a_failed_start_fails_requests_only_if_no_vm_can_take_them() {
    let mut fixture = Fixture::new(Scaling::default());
    fixture.requests(2);
    fixture.fail_one();
    assert!(fixture.refused.is_empty());
    fixture.fail_one();
    assert_eq!(fixture.refused, [(0, Refusal::StartFailed), (1, Refusal::StartFailed)]);

    fixture.requests(2);
    assert!(fixture.starting.is_empty());
    fixture.wait(1000);
    fixture.fail_one();
    fixture.start_all();
    assert_eq!((fixture.finish(2), fixture.finish(3), fixture.refused.len()), (0, 0, 2));
}

#[test]
fn a_lowered_maximum_and_a_close_stop_vms() {
    let mut fixture = Fixture::new(Scaling::default());
    fixture.requests(3);
    fixture.start_all();
    fixture.scheduler.rules.max_vms = 1;
    fixture.requests(1);
    assert_eq!([0, 1].map(|request| fixture.finish(request)), [0, 1]);
    assert_eq!((&fixture.stopped[..], fixture.scheduler.load().waiting), (&[0, 1][..], 1));
    fixture.scheduler.close();
    fixture.settle();
    assert_eq!(
        (&fixture.refused[..], fixture.scheduler.load()),
        (&[(3, Refusal::ShuttingDown)][..], Load::default())
    );
}

#[test]
fn after_a_failed_start_a_request_that_may_not_queue_is_taken_only_by_a_vm_that_runs() {
    let mut fixture = Fixture::new(Scaling { concurrency: 1, ..Scaling::default() });
    let offer = |fixture: &mut Fixture, request| {
        fixture.scheduler.admit(request, false).unwrap();
        fixture.settle();
    };
    fixture.requests(1);
    fixture.start_all();
    offer(&mut fixture, 10);
    fixture.requests(1);
    (0..2).for_each(|_| fixture.fail_one());
    offer(&mut fixture, 11);
    assert_eq!(fixture.refused, [10, 11].map(|request| (request, Refusal::QueueFull)));
    assert_eq!([0, 1].map(|request| fixture.finish(request)), [0, 0]);
    offer(&mut fixture, 12);
    fixture.now += PASS_ON_AFTER_FAILURE;
    offer(&mut fixture, 13);
    assert_eq!((fixture.granted[&12].1, fixture.starting.len(), fixture.refused.len()), (0, 1, 2));
}

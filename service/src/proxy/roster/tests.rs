use super::*;
use crate::types::Scaling;

/// Carries the steps out by hand. VMs and requests are numbers, from 0.
struct Stage {
    roster: Roster<usize, usize>,
    now: Instant,
    counts: (usize, usize),
    starting: VecDeque<Generation>,
    /// Each request's VM.
    granted: BTreeMap<usize, (Id, usize)>,
    refused: Vec<(usize, Refusal)>,
    stopped: Vec<usize>,
}

impl Stage {
    fn new(scaling: Scaling) -> Self {
        let (counts, starting, granted, refused, stopped) = Default::default();
        let roster = Roster::new(Rules::new(&scaling).unwrap());
        Self { roster, now: Instant::now(), counts, starting, granted, refused, stopped }
    }

    fn settle(&mut self) {
        for step in self.roster.settle(self.now) {
            match step {
                Step::Grant(request, id, vm) => drop(self.granted.insert(request, (id, vm))),
                Step::Refuse(request, why) => self.refused.push((request, why)),
                Step::Start(generation) => self.starting.push_back(generation),
                Step::Stop(vm) => {
                    self.stopped.push(vm);
                    self.roster.stopped();
                    self.settle();
                }
            }
        }
    }

    fn request(&mut self) -> Result<Id, Refusal> {
        let id = self.roster.admit(self.counts.1)?;
        self.counts.1 += 1;
        self.settle();
        Ok(id)
    }

    fn requests(&mut self, count: usize) {
        (0..count).for_each(|_| assert!(self.request().is_ok()));
    }

    fn start_all(&mut self) {
        while let Some(generation) = self.starting.pop_front() {
            self.roster.started(self.counts.0, generation, self.now);
            self.counts.0 += 1;
            self.settle();
        }
    }

    fn fail_one(&mut self) {
        self.roster.failed(self.starting.pop_front().unwrap(), Refusal::StartFailed, self.now);
        self.settle();
    }

    /// Returns the VM that it had.
    fn finish(&mut self, request: usize) -> usize {
        let (id, vm) = self.granted.remove(&request).unwrap();
        self.roster.release(id, self.now);
        self.settle();
        vm
    }

    fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while let Some(deadline) = self.roster.deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.settle();
        }
        self.now = end;
    }
}

#[test]
fn a_trickle_stays_on_one_vm_and_the_others_stop_after_their_idle_time() {
    let mut stage = Stage::new(Scaling { idle_timeout_ms: 1000, ..Scaling::default() });
    stage.requests(3);
    stage.start_all();
    for request in [0, 2, 1] {
        stage.wait(1);
        stage.finish(request);
    }
    for request in 3..8 {
        stage.wait(300);
        stage.requests(1);
        assert_eq!(stage.finish(request), 1);
    }
    assert_eq!(stage.stopped, [0, 2]);
    stage.wait(999);
    assert_eq!(stage.roster.load().vms, 1);
    stage.wait(1);
    assert_eq!((stage.roster.load(), stage.roster.deadline()), (Load::default(), None));
}

#[test]
fn the_queue_holds_its_number_beyond_the_maximum_and_is_served_in_order() {
    let mut stage =
        Stage::new(Scaling { max_vms: 2, concurrency: 3, queue: 2, ..Scaling::default() });
    stage.requests(7);
    let last = stage.request().unwrap();
    assert_eq!((stage.request(), stage.starting.len()), (Err(Refusal::QueueFull), 2));
    stage.start_all();
    assert_eq!(stage.roster.load(), Load { vms: 2, active: 6, waiting: 2 });
    assert_eq!(stage.request(), Err(Refusal::QueueFull));
    stage.roster.withdraw(last);
    stage.requests(1);
    let vm = stage.finish(4);
    assert_eq!((stage.granted[&6].1, stage.granted.contains_key(&8)), (vm, false));
    stage.finish(0);
    assert!(stage.granted.contains_key(&8) && !stage.granted.contains_key(&7));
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
        let (mut stage, mut served) = (Stage::new(scaling), BTreeMap::<usize, u64>::new());
        stage.requests(30);
        for request in 0..30 {
            stage.start_all();
            assert!(stage.roster.load().vms <= 2);
            *served.entry(stage.finish(request)).or_default() += 1;
        }
        assert_eq!(served.values().max(), Some(&limit));
        assert!(served.iter().all(|(vm, &count)| (count == limit) == stage.stopped.contains(vm)));
    }
}

#[test]
fn an_old_vm_finishes_its_request_and_gets_no_other() {
    let mut stage =
        Stage::new(Scaling { max_age_ms: Some(500), concurrency: 9, ..Scaling::default() });
    stage.requests(1);
    stage.start_all();
    stage.wait(500);
    stage.requests(1);
    stage.start_all();
    assert_eq!((stage.finish(1), stage.stopped.len()), (1, 0));
    assert_eq!((stage.finish(0), &stage.stopped[..]), (0, &[0][..]));
    stage.wait(500);
    assert_eq!(stage.stopped, [0, 1]);
}

#[test]
fn after_a_switch_no_request_goes_to_an_earlier_vm_or_waits_for_one() {
    let mut stage = Stage::new(Scaling { max_vms: 2, ..Scaling::default() });
    stage.requests(1);
    stage.start_all();
    stage.requests(2);
    stage.roster.switch();
    stage.settle();
    stage.start_all();
    assert_eq!(stage.stopped, [1]);
    assert_eq!([1, 2, 0].map(|request| stage.finish(request)), [2, 3, 0]);
    assert_eq!((stage.stopped, stage.refused), (vec![1, 0], vec![]));
}

#[test]
fn a_failed_start_fails_requests_only_if_no_vm_can_take_them() {
    let mut stage = Stage::new(Scaling::default());
    stage.requests(2);
    stage.fail_one();
    assert!(stage.refused.is_empty());
    stage.fail_one();
    assert_eq!(stage.refused, [(0, Refusal::StartFailed), (1, Refusal::StartFailed)]);

    stage.requests(2);
    assert!(stage.starting.is_empty());
    stage.wait(1000);
    stage.fail_one();
    stage.start_all();
    assert_eq!((stage.finish(2), stage.finish(3), stage.refused.len()), (0, 0, 2));
}

#[test]
fn a_lowered_maximum_and_a_close_stop_vms() {
    let mut stage = Stage::new(Scaling::default());
    stage.requests(3);
    stage.start_all();
    stage.roster.rules.max_vms = 1;
    stage.requests(1);
    assert_eq!([0, 1].map(|request| stage.finish(request)), [0, 1]);
    assert_eq!((&stage.stopped[..], stage.roster.load().waiting), (&[0, 1][..], 1));
    stage.roster.close();
    stage.settle();
    assert_eq!(
        (&stage.refused[..], stage.roster.load()),
        (&[(3, Refusal::ShuttingDown)][..], Load::default())
    );
}

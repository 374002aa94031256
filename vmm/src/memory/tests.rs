//! Tests of the RAM as a whole: captures and forks, without KVM.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

use vm_memory::{Bytes, GuestAddress};

use super::*;

const PAGES: u32 = 16_384;

fn new_ram() -> Ram {
    Ram::new(MachineConfig::new(u64::from(PAGES) * 4096, 1).unwrap()).unwrap()
}

fn booted() -> Ram {
    let ram = new_ram();
    ram.map_boot_memfd().unwrap();
    ram
}

fn write(ram: &Ram, page: u32, value: u32) {
    ram.guest().write_obj(value, GuestAddress(u64::from(page) * 4096)).unwrap();
}

fn read(ram: &Ram, page: u32) -> u32 {
    ram.guest().read_obj(GuestAddress(u64::from(page) * 4096)).unwrap()
}

fn read_all(ram: &Ram) -> Vec<u32> {
    (0..PAGES).map(|page| read(ram, page)).collect()
}

fn fork(parent: &Ram) -> (Backing, ForkCleanup) {
    parent.wait_until_filled().unwrap();
    let mut captured = parent.capture().unwrap();
    let forked = captured.fork().unwrap();
    captured.finish();
    forked
}

fn child_of(backing: Backing, mut mapper: LazyMapper) -> Ram {
    let child = new_ram();
    child.restore(backing, &mut mapper, None, |error| panic!("{error}")).unwrap();
    child
}

#[test]
fn a_first_capture_has_what_was_written_and_not_what_was_freed() {
    for is_frozen_early in [false, true] {
        let ram = booted();
        (10..1500).for_each(|page| write(&ram, page, page));
        ram.prepare_capture().unwrap();
        if is_frozen_early {
            ram.freeze_boot_memory().unwrap();
        }
        ram.free(&(1000..1500).into());
        [9, 1200, 3000].into_iter().for_each(|page| write(&ram, page, page));

        let captured = ram.capture().unwrap();
        let pages = &captured.changes(None).0 - &captured.freed();
        drop(captured);
        let pages: Vec<u32> = pages.runs(1).map(|run| run.first).collect();
        assert_eq!(pages, Vec::from_iter((9..1000).chain([1200, 3000])));
        assert!(pages.into_iter().all(|page| read(&ram, page) == page));
    }
}

#[test]
fn a_frozen_base_stands_for_no_page_that_was_written_or_freed_in_any_generation() {
    let parent = booted();
    (10..20).for_each(|page| write(&parent, page, 1));
    fork(&parent);
    write(&parent, 11, 2);
    parent.free(&(12..13).into());
    let child = child_of(fork(&parent).0, LazyMapper::prepared());
    child.wait_until_filled().unwrap();
    for (ram, page) in [(&parent, 13), (&child, 14)] {
        write(ram, page, 3);
        drop(ram.capture().unwrap());
        let unchanged = Vec::from_iter(ram.frozen_base().unwrap().1.runs(1).map(|run| run.first));
        assert_eq!(unchanged, Vec::from_iter((10..20).filter(|it| ![11, 12, page].contains(it))));
    }
}

#[test]
fn a_secret_that_is_wiped_after_the_preparation_is_not_in_the_base_that_forks_get() {
    let ram = booted();
    write(&ram, 7, 0x5ec2e7);
    ram.prepare_capture().unwrap();
    write(&ram, 7, 0);
    ram.freeze_boot_memory().unwrap();
    let backing::Base::Frozen(base) = fork(&ram).0.base else { panic!("it has no frozen base") };
    let mut bytes = [1; 4];
    rustix::io::pread(&base.file, &mut bytes[..], 7 * 4096).unwrap();
    assert_eq!(bytes, [0; 4]);
}

#[test]
fn no_write_is_lost_while_the_memory_of_a_running_guest_is_frozen() {
    // The writer enters a hole with each of its first writes, and then rewrites pages with data.
    let page_of = |step: u32| step.wrapping_mul(1031) % PAGES;
    for head_start in 0..40 {
        let (ram, steps, is_over) = (booted(), AtomicU32::new(0), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    let page = page_of(steps.fetch_add(1, SeqCst));
                    write(&ram, page, read(&ram, page) + 1);
                    thread::yield_now();
                }
            });
            while steps.load(SeqCst) < head_start / 4 {
                thread::yield_now();
            }
            ram.prepare_capture().unwrap();
            ram.freeze_boot_memory().unwrap();
            is_over.store(true, SeqCst);
        });
        let mut expected = vec![0; PAGES as usize];
        (0..steps.into_inner()).for_each(|step| expected[page_of(step) as usize] += 1);
        assert!(read_all(&child_of(fork(&ram).0, LazyMapper::prepared())) == expected);
    }
}

#[test]
fn a_fork_gets_the_short_runs_that_cross_either_edge_of_a_hole() {
    let parent = booted();
    (2000..2010).for_each(|page| write(&parent, page, 1));
    fork(&parent);
    [1999, 2000, 2009, 2010].into_iter().for_each(|page| write(&parent, page, 2));

    let child = child_of(fork(&parent).0, LazyMapper::prepared());
    let pages = [1998, 1999, 2000, 2001, 2009, 2010, 2011];
    assert_eq!(pages.map(|page| read(&child, page)), [0, 2, 2, 1, 2, 2, 0]);
}

#[test]
fn each_generation_of_forks_has_its_parents_instant_with_or_without_userfaultfd() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut scribble = |ram: &Ram, model: &mut [u32], runs: u32| {
        for _ in 0..runs {
            let first = rng.u32(..PAGES - 8);
            for page in first..first + rng.u32(1..8) {
                model[page as usize] = rng.u32(..);
                write(ram, page, model[page as usize]);
            }
        }
    };
    let (mut parent, mut model) = (booted(), vec![0; PAGES as usize]);
    // Few runs leave holes and are copied in the pause. Many runs need a holder process.
    for (generation, runs) in [6, 3000, 40, 3000, 3000, 0, 2000].into_iter().enumerate() {
        scribble(&parent, &mut model, runs);
        let ((backing, _first), instant) = (fork(&parent), model.clone());
        scribble(&parent, &mut model, 500);
        let (later_backing, _second) = fork(&parent);
        scribble(&parent, &mut model.clone(), 3000);

        let mapper = if generation == 3 { LazyMapper::default() } else { LazyMapper::prepared() };
        let (child, later) =
            (child_of(backing, mapper), child_of(later_backing, LazyMapper::prepared()));
        // From the end, where the holder comes last.
        assert!((0..PAGES).rev().all(|page| read(&child, page) == instant[page as usize]));
        parent = later;
    }
    assert!(read_all(&parent) == model);
}

//! Runs a test in the lab, by running this same test program there. All such tests share a few labs.

use std::io::{BufRead, BufReader, Write};
use std::ops::Div;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, thread};

use parking_lot::Mutex;

use super::minio;
use super::{MVM, busybox_image, linux, peer, server_guest, web, witness};

const END: &str = "-- end of test --";
const LAB_MEMORY: u64 = 4 << 30;

/// The labs, each started when a test first needs it. A lab has one CPU, so there is one for each
/// core, as far as they fit in half of this machine's memory. There are at least two.
static LABS: LazyLock<Vec<Mutex<Option<Child>>>> = LazyLock::new(|| {
    let cores = thread::available_parallelism().unwrap().get();
    let fitting = nix::sys::sysinfo::sysinfo().unwrap().ram_total() / 2 / LAB_MEMORY;
    (0..cores.min(fitting.try_into().unwrap()).max(2)).map(|_| Mutex::default()).collect()
});

/// Whether this process runs in the lab.
pub(super) fn is_inside() -> bool {
    env::var_os("MVM_IN_LAB").is_some()
}

/// The first line of a test that runs the witness. Without `/dev/kvm`, it moves the test to the lab.
macro_rules! needs_kvm {
    () => {
        if !std::path::Path::new("/dev/kvm").exists() {
            return crate::support::in_lab(|| panic!("the lab has no KVM"));
        }
    };
}
pub(crate) use needs_kvm;

/// Picks a size, a count or a time by where the test runs. The lab is tens of times slower than its host.
pub fn lab_or<T>(in_the_lab: T, elsewhere: T) -> T {
    if is_inside() { in_the_lab } else { elsewhere }
}

/// Scales a figure that depends on the size of the witness's heap, which is a quarter as large in the lab.
pub fn scaled<T: Div<Output = T> + From<u8>>(figure: T) -> T {
    figure / lab_or(4, 1).into()
}

/// Runs a test that boots Linux: on this host if its KVM can do that, and otherwise in the lab.
pub fn with_linux(test: impl FnOnce()) {
    if mvm_lab::kvm_boots_linux() { test() } else { in_lab(test) }
}

/// Runs a test in the lab, where it is root on a machine of its own.
pub fn in_lab(test: impl FnOnce()) {
    if is_inside() {
        return test();
    }
    let mut slot = loop {
        match LABS.iter().find_map(|slot| slot.try_lock()) {
            Some(slot) => break slot,
            None => thread::sleep(Duration::from_millis(50)),
        }
    };
    let lab = slot.get_or_insert_with(start);
    writeln!(lab.stdin.as_mut().unwrap(), "{}", thread::current().name().unwrap()).unwrap();
    let lines = BufReader::new(lab.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let output = lines.take_while(|line| line != END).collect::<Vec<_>>().join("\n");
    println!("{output}");
    assert!(output.contains("test result: ok. 1 passed"), "it failed in the lab");
}

/// Starts a lab that runs each test whose name it reads. It ends when this process closes its input.
fn start() -> Child {
    let _built_first = (witness(), server_guest(), linux(), peer(), web(), busybox_image());
    let script = r#"while read -r test; do "$0" --exact "$test" --nocapture </dev/null 2>&1; echo "$1"; done"#;
    let mut command = Command::new(MVM);
    let port = minio::address().port().to_string();
    command.env(minio::PORT_VARIABLE, &port);
    command
        .args([
            "lab",
            "--memory",
            &(LAB_MEMORY >> 20).to_string(),
            "--forward",
            &port,
            "--",
            "sh",
            "-c",
            script,
        ])
        .arg(env::current_exe().unwrap())
        .arg(END);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

//! State that outlasts a VM's process: sleep, a new start on old files, and volumes.

mod crashes;
mod long;
mod sleep;
mod starting;
mod volumes;

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

pub use self::long::databases::debian_store;
use crate::support::*;

/// The live VMM processes that belong to named VMs.
fn vmm_count(host: &Host) -> usize {
    processes_logging_under(&host.path("home/run/vms")).len()
}

/// Kills the daemon and its VMs' processes, as a power cut would. Nothing is written on the way.
fn cut_power(host: &Host) {
    signal(host.daemon_pid(), SIGKILL);
    for process in processes_logging_under(&host.path("home")) {
        try_signal(process.file_name().unwrap().to_str().unwrap().parse().unwrap(), SIGKILL);
    }
}

fn host_port(vm: &Value) -> u16 {
    vm["ports"][0].number("host").try_into().unwrap()
}

/// The body of the reply to a GET on a port of the host's loopback.
fn get(port: u16, path: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no reply: {reply:?}")).1.to_owned()
}

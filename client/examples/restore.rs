//! Restores a snapshot, runs a command in the clone, and stops the clone.
//!
//! `cargo run -p mvm-client --example restore -- SOCKET SNAPSHOT COMMAND...`

use std::env;
use std::error::Error;

use mvm_client::api::{Exec, Name, Process, RestoreSnapshot};
use mvm_client::{BlockingClient, Client, Endpoint};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [socket, snapshot, command @ ..] = &arguments[..] else {
        return Err("give a socket, a snapshot and a command".into());
    };
    let snapshot: Name = snapshot.parse()?;
    let client = BlockingClient::new(&Client::new(Endpoint::unix(socket)))?;

    let restore = RestoreSnapshot::default();
    let vm = client.call(|mvm| mvm.restore_snapshot(&snapshot, &restore))?.remove(0);
    println!("{} was ready in {} ms", vm.name, vm.ready_ms);

    let process = Process { command: command.to_vec(), ..Process::default() };
    let exec = Exec { process, ..Exec::default() };
    let result = client.call(|mvm| mvm.exec_in_vm(&vm.name, &exec));
    client.call(|mvm| mvm.stop_vm(&vm.name))?;
    print!("{}", result?.stdout);
    Ok(())
}

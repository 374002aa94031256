//! Real Valkey servers on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};

use super::{free_address, wait_until};

/// A Valkey server and its address. The server is killed when this is dropped.
pub struct Valkey(Child, pub SocketAddr);

impl Valkey {
    pub fn start() -> Self {
        Self::at(free_address())
    }

    pub fn at(address: SocketAddr) -> Self {
        Self::with(address, &[])
    }

    pub fn with(address: SocketAddr, flags: &[&str]) -> Self {
        let mut command = Command::new("valkey-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
        let child = command
            .args(flags)
            .stdout(Stdio::null())
            .spawn()
            .expect("valkey-server is on the PATH; run scripts/test");
        wait_until("Valkey listens", || TcpStream::connect(address).is_ok());
        Self(child, address)
    }

    pub fn pid(&self) -> u64 {
        self.0.id().into()
    }

    /// Sends a command whose reply is one line, and returns that line without its type byte.
    pub fn ask(&self, command: &str) -> String {
        let (mut socket, mut reply) = (TcpStream::connect(self.1).unwrap(), [0; 64]);
        socket.write_all(format!("{command}\r\n").as_bytes()).unwrap();
        let len = socket.read(&mut reply).unwrap();
        String::from_utf8_lossy(&reply[1..len]).trim().to_owned()
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

//! A registry on loopback.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::support::*;

/// It is killed when this is dropped.
pub struct Registry(Child, pub SocketAddr);

impl Registry {
    pub fn serve(data: &Path, host: &Host) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {data:?}}}}}\nhttp: {{addr: \"{address}\"}}\n"
        );
        fs::write(host.path("registry.yml"), config).unwrap();
        let mut command = Command::new("docker-registry");
        command
            .arg("serve")
            .arg(host.path("registry.yml"))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let registry = Self(command.spawn().unwrap(), address);
        wait_until("the registry listens", || TcpStream::connect(address).is_ok());
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

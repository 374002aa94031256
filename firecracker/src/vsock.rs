//! The host's side of Firecracker's hybrid vsock, which maps ports to Unix sockets.
//!
//! A host program connects to `uds_path`, and sends `CONNECT PORT`. A guest's connection to a port
//! leads to the socket `uds_path_PORT`. This process only makes the connections, and the data
//! passes directly between the sockets and the VMM.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result};
use mvm_vmm::{ConnectRequest, HybridVsock, Vmm};
use mvm_wire::Fd;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use crate::resources::Vsock;

const MAX_LINE: usize = 32;
const LINE_TIMEOUT: Duration = Duration::from_secs(10);

/// Sets up vsock connections in both directions. Dropping it removes the socket at `uds_path`.
pub struct VsockMuxer {
    path: PathBuf,
    listener: UnixListener,
    connect_requests: UnixDatagram,
}

impl VsockMuxer {
    /// Listens on `uds_path`. Also returns the settings that the VMM needs.
    pub fn bind(
        &Vsock { guest_cid, uds_path: ref path, .. }: &Vsock,
    ) -> Result<(Self, HybridVsock)> {
        let (hybrid_vsock, connect_requests) = HybridVsock::new(guest_cid)?;
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok((Self { path: path.clone(), listener, connect_requests }, hybrid_vsock))
    }

    /// Starts one thread for the host's connections, and one for the guest's.
    pub fn serve(&self, vmm: &Vmm) -> io::Result<()> {
        let (listener, own) = (self.listener.try_clone()?, vmm.clone());
        thread::spawn(move || {
            mvm_wire::accept_all(listener, move |socket| connect_to_guest(&own, socket))
        });
        let (connect_requests, vmm, path) =
            (self.connect_requests.try_clone()?, vmm.clone(), self.path.clone());
        thread::spawn(move || {
            while let Ok(connect_request) = ConnectRequest::receive(&connect_requests) {
                let mut target = path.clone().into_os_string();
                target.push(format!("_{}", connect_request.host_port));
                let _ =
                    vmm.complete_connect(connect_request, connect_to_host(target.as_ref()).ok());
            }
        });
        Ok(())
    }
}

impl Drop for VsockMuxer {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Connects to a host program's socket without blocking. A listener whose backlog is full refuses,
/// and so holds up no connection to another port.
fn connect_to_host(path: &Path) -> nix::Result<Fd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let own = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(own.as_raw_fd(), &UnixAddr::new(path)?).map(|()| Fd::new(own))
}

/// Joins a host program's socket to the port that it names. After any failure, the program sees its
/// socket closed.
fn connect_to_guest(vmm: &Vmm, socket: UnixStream) {
    if let Some(port) = read_port(&socket) {
        let _ = vmm.connect(Fd::new(socket), port, Vec::new());
    }
}

/// Reads `CONNECT PORT` and a newline, and no byte more.
fn read_port(mut socket: &UnixStream) -> Option<u32> {
    socket.set_read_timeout(Some(LINE_TIMEOUT)).ok()?;
    let (mut line, mut byte) = (String::new(), [0]);
    while !line.ends_with('\n') {
        socket.read_exact(&mut byte).ok().filter(|()| line.len() < MAX_LINE)?;
        line.push(char::from(byte[0]).to_ascii_lowercase());
    }
    line.strip_prefix("connect ")?.trim().parse().ok()
}

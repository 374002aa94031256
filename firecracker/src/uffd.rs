//! The `Uffd` memory backend: hands a restored VM's userfaultfd to a page handler that speaks
//! Firecracker's protocol.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use mvm_vmm::{LazyMemory, MachineShape, PAGE_SIZE};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::json;

/// The connection to a page handler. Some handlers exit when it closes, so keep it while the VM runs.
pub struct PageHandler(UnixStream);

impl PageHandler {
    pub fn connect(path: &Path) -> Result<Self> {
        let socket = UnixStream::connect(path);
        socket.map(Self).with_context(|| format!("no page handler listens on {}", path.display()))
    }

    /// Sends the one message of the protocol. The VMM maps the RAM in one piece, so it is one region.
    pub fn hand_over(&self, memory: Option<LazyMemory>, shape: &MachineShape) -> Result<()> {
        let memory = memory.context("the VMM gave no userfaultfd")?;
        let page_size = if shape.options.has_huge_pages { 2 << 20 } else { PAGE_SIZE };
        // Despite its name, `page_size_kib` is in bytes too. Older handlers read only that field.
        let regions = json!([{
            "base_host_virt_addr": memory.external_ram,
            "size": shape.config.memory_bytes(),
            "offset": 0,
            "page_size": page_size,
            "page_size_kib": page_size,
        }]);
        let (text, uffd) = (regions.to_string(), [memory.uffd.as_fd().as_raw_fd()]);
        let (data, rights) = ([IoSlice::new(text.as_bytes())], [ControlMessage::ScmRights(&uffd)]);
        let sent = sendmsg::<()>(self.0.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None);
        sent.map(drop).context("cannot write to the page handler")
    }
}

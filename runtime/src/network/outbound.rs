//! Keeps a running VM's outbound network working: it restarts passt, and tells the VMM's filter
//! when the host's addresses change.
//!
//! passt can be killed at any time, and Nomad and Kubernetes kill it whenever the daemon restarts.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use mvm_vmm::{Links, Uplink};
use mvm_wire::egress::Allow;
use nix::libc::RTMGRP_IPV4_IFADDR;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{self, AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType};
use tokio::time::sleep;

use super::passt;
use crate::error::{Error, Result};
use crate::process::readable;
use crate::vmm::VmmProcess;

/// Delay after a restart of passt and after a failure, so that neither keeps the daemon busy.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Looks after the outbound network of a VMM, whose guest may also reach what is in `allowed`. The VM's
/// owner runs this for as long as it has that VMM.
pub(crate) async fn keep_outbound_up(vmm: VmmProcess, allowed: Vec<Allow>) {
    keep_trying(&vmm, || repair_or_wait(&vmm, &allowed)).await
}

/// Repeats `step` until the VMM has ended, and logs each new failure.
pub(super) async fn keep_trying<F: Future<Output = Result<()>>>(
    vmm: &VmmProcess,
    step: impl Fn() -> F,
) {
    let mut last_error = None;
    loop {
        match step().await {
            Ok(()) => last_error = None,
            Err(Error::VmEnded { .. }) => return,
            Err(error) => {
                let error = Some(error.to_string());
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::error!(vm = %vmm.name, "cannot keep its network up: {error}");
                }
                last_error = error;
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Starts passt if it has ended. Otherwise it gives the VMM the host's addresses, and waits until
/// those change or passt ends.
async fn repair_or_wait(vmm: &VmmProcess, allowed: &[Allow]) -> Result<()> {
    let can_change_uplink = vmm.call("reach", |vmm| vmm.status()).await?.has_changeable_links();
    let (Links { mac, uplink, .. }, _) = vmm.call("reach", |vmm| vmm.links()).await?;
    // The VMM's copy of the link must stay the only one, so that passt ends with the VMM.
    let events = uplink.as_ref().map(|uplink| NetworkEvents::watch(Some(uplink))).transpose();
    drop(uplink);
    let Some(events) = events.map_err(Error::system("watch the network"))? else {
        return std::future::pending().await;
    };

    if !events.has_passt_ended() {
        if can_change_uplink {
            let addresses = passt::host_addresses()?;
            vmm.call("update", |vmm| vmm.set_host_addresses(addresses)).await?;
        }
        return events.wait().await;
    }
    if !can_change_uplink {
        return Err(Error::Invalid(
            "passt has ended, and a VMM from before the upgrade cannot take another; \
             snapshot the VM, and restore that with --replace"
                .to_owned(),
        ));
    }
    let uplink = passt::start(mac, allowed.to_vec(), vmm.dir()).await?;
    vmm.call("reconnect", |vmm| vmm.replace_uplink(uplink)).await?;
    tracing::warn!(vm = %vmm.name, "passt had ended, and was started again");
    sleep(RETRY_DELAY).await;
    Ok(())
}

/// An epoll that becomes readable when passt closes its end of a link, or the host gains or loses an
/// IPv4 address. It is not woken by the link's traffic, and does not keep the link open.
pub(super) struct NetworkEvents {
    epoll: Epoll,
    _netlink: OwnedFd,
}

impl NetworkEvents {
    const HANG_UP: u64 = 0;
    const ADDRESSES: u64 = 1;

    pub fn watch(uplink: Option<&Uplink>) -> io::Result<Self> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
        let netlink = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        let group = NetlinkAddr::new(0, RTMGRP_IPV4_IFADDR.cast_unsigned());
        socket::bind(netlink.as_raw_fd(), &group)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        if let Some(uplink) = uplink {
            epoll.add(uplink.as_fd(), EpollEvent::new(EpollFlags::EPOLLRDHUP, Self::HANG_UP))?;
        }
        epoll.add(&netlink, EpollEvent::new(EpollFlags::EPOLLIN, Self::ADDRESSES))?;
        Ok(Self { epoll, _netlink: netlink })
    }

    pub async fn wait(&self) -> Result<()> {
        readable(&self.epoll.0).await.map_err(Error::system("watch the network"))
    }

    fn has_passt_ended(&self) -> bool {
        let mut events = [EpollEvent::empty(); 2];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events[..count].iter().any(|event| event.data() == Self::HANG_UP)
    }
}

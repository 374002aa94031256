//! Keeps a running VM's outbound network working: it restarts passt, and tells the VMM's filter
//! when the host's addresses change.
//!
//! passt can be killed at any time, and Nomad and Kubernetes kill it whenever the service restarts.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use mvm_vmm::{Links, Uplink};
use nix::libc::RTMGRP_IPV4_IFADDR;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{self, AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType};
use tokio::time::sleep;

use super::{network, passt};
use crate::error::{Error, Result};
use crate::vm::{Vm, readable};

/// Delay after a restart of passt and after a failure, so that neither keeps the service busy.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Spawns the task that looks after the VM's outbound network, if it has one. The task ends with the
/// VM, and also when the VM gets another name.
pub(super) fn supervise(vm: &Arc<Vm>) {
    if !network::is_outbound(&vm.record().instance) {
        return;
    }
    let vm = vm.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = vm.ended() => {}
            () = maintain(&vm) => {}
        }
    });
}

async fn maintain(vm: &Vm) {
    let mut last_error = None;
    loop {
        match repair_or_wait(vm).await {
            Ok(()) => last_error = None,
            Err(Error::VmEnded { .. }) => return,
            Err(error) => {
                let error = Some(error.to_string());
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::error!(vm = %vm.name, "cannot keep its network up: {error}");
                }
                last_error = error;
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Starts passt if that has ended. Otherwise it renews the host's addresses, and waits for a change.
async fn repair_or_wait(vm: &Vm) -> Result<()> {
    let is_current = vm.call("reach", |vmm| vmm.status()).await?.revision >= 1;
    let (Links { mac, uplink, .. }, _) = vm.call("reach", |vmm| vmm.links()).await?;
    // The VMM's copy of the link must stay the only one, so that passt ends with the VMM.
    let changes = uplink.as_ref().map(Changes::watch).transpose();
    drop(uplink);
    let Some(changes) = changes.map_err(Error::system("watch the network"))? else {
        return std::future::pending().await;
    };

    if !changes.has_passt_ended() {
        if is_current {
            let addresses = passt::host_addresses()?;
            vm.call("update", |vmm| vmm.set_host_addresses(addresses)).await?;
        }
        return readable(&changes.epoll.0).await.map_err(Error::system("watch the network"));
    }
    if !is_current {
        return Err(Error::Invalid(
            "passt has ended, and a VMM from before the upgrade cannot take another; \
             snapshot the VM, and restore that with --replace"
                .to_owned(),
        ));
    }
    let uplink = passt::start(mac, &vm.record().instance.allow, &vm.dir.network_log()).await?;
    vm.call("reconnect", |vmm| vmm.replace_uplink(uplink)).await?;
    tracing::warn!(vm = %vm.name, "passt had ended, and was started again");
    sleep(RETRY_DELAY).await;
    Ok(())
}

/// An epoll that becomes readable when passt closes its end of a link, or the host gains or loses an
/// IPv4 address. It is not woken by the link's traffic, and does not keep the link open.
struct Changes {
    epoll: Epoll,
    _netlink: OwnedFd,
}

impl Changes {
    const HANG_UP: u64 = 0;
    const ADDRESSES: u64 = 1;

    fn watch(uplink: &Uplink) -> io::Result<Self> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
        let netlink = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        let group = NetlinkAddr::new(0, RTMGRP_IPV4_IFADDR.cast_unsigned());
        socket::bind(netlink.as_raw_fd(), &group)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(uplink.as_fd(), EpollEvent::new(EpollFlags::EPOLLRDHUP, Self::HANG_UP))?;
        epoll.add(&netlink, EpollEvent::new(EpollFlags::EPOLLIN, Self::ADDRESSES))?;
        Ok(Self { epoll, _netlink: netlink })
    }

    fn has_passt_ended(&self) -> bool {
        let mut events = [EpollEvent::empty(); 2];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events[..count].iter().any(|event| event.data() == Self::HANG_UP)
    }
}

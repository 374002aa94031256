//! Connects a VM's network device to a [`Filter`] in this process, for the rules that the VMM's own
//! filter cannot enforce.
//!
//! The link ends with this process, so such a guest reaches nothing while no daemon runs.

use std::os::unix::net::UnixStream as StdUnixStream;

use mvm_egress::Filter;
use mvm_vmm::Uplink;
use mvm_wire::Fd;
use tokio::net::UnixStream;

use super::outbound::{NetworkEvents, keep_trying};
use super::passt;
use crate::error::{Error, Result};
use crate::vmm::VmmProcess;

/// Gives the VMM a new link, in place of any that it has. Returns this process's end of it.
pub(crate) async fn attach(vmm: &VmmProcess) -> Result<UnixStream> {
    let pair = || {
        let (ours, theirs) = StdUnixStream::pair()?;
        ours.set_nonblocking(true)?;
        std::io::Result::Ok((UnixStream::from_std(ours)?, Fd::new(theirs)))
    };
    let (ours, socket) = pair().map_err(Error::system("make a socket"))?;
    let uplink = Uplink::Stream { socket, egress: passt::open_egress()? };
    vmm.call("reconnect", |vmm| vmm.replace_uplink(uplink)).await?;
    Ok(ours)
}

/// Runs `filter` on the VMM's link, which is `attached` already or is made now. The VM's owner runs this
/// for as long as it has that VMM.
pub(crate) async fn keep_filter_up(vmm: VmmProcess, filter: Filter, attached: Option<UnixStream>) {
    let attached = &parking_lot::Mutex::new(attached);
    let (vmm, filter) = (&vmm, &filter);
    keep_trying(vmm, || async move {
        let link = attached.lock().take();
        let link = match link {
            Some(link) => link,
            None => attach(vmm).await?,
        };
        tokio::select! {
            // The filter must know the host's addresses before it sees a packet.
            biased;
            failed = follow_host_addresses(filter) => failed,
            ended = filter.run(link, || start_passt(vmm)) => {
                // The usual cause is the VMM's end, which this call then reports.
                vmm.activity().await?;
                ended.map_err(Error::system("filter the network"))
            }
        }
    })
    .await
}

async fn follow_host_addresses(filter: &Filter) -> Result<()> {
    loop {
        let events = NetworkEvents::watch(None).map_err(Error::system("watch the network"))?;
        filter.set_host_addresses(passt::host_addresses()?);
        events.wait().await?;
    }
}

async fn start_passt(vmm: &VmmProcess) -> Option<UnixStream> {
    let start = async {
        let mac = vmm.call("reach", |vmm| vmm.links()).await?.0.mac;
        passt::spawn(mac, vmm.dir()).await
    };
    start.await.inspect_err(|error| tracing::error!(vm = %vmm.name, "{error}")).ok()
}

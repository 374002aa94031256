//! An entry point for a fuzzer into all that the filter reads from a guest.

use std::future::Ready;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mvm_api::{Instance, Net};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::{Authority, Filter, GuestNetwork, Rules, proxy};

const NETWORK: GuestNetwork = GuestNetwork {
    gateway: Ipv4Addr::new(192, 0, 0, 1),
    resolver: Ipv4Addr::new(192, 0, 0, 3),
    proxy: Ipv4Addr::new(192, 0, 0, 5),
    mac: [2; 6],
    mtu: 1500,
};

/// Sends the input as the frames of a link, and as a connection to the proxy. The rules allow nothing,
/// so no frame may reach passt. Returns whether something with a name or an address was refused.
pub fn filter(input: &[u8]) -> bool {
    let is_understood = Arc::new(AtomicBool::new(false));
    let noted = is_understood.clone();
    let report = move |refusal: crate::Refusal| {
        assert!(!refusal.destination.contains(char::is_control));
        noted.fetch_or(!refusal.destination.starts_with(':'), Relaxed);
    };
    let rules = Rules::of(&Instance { net: Some(Net::Restricted), ..Instance::default() });
    let rules = rules.ok().flatten().expect("these rules are valid");
    let filter = Filter::new(NETWORK, rules, Arc::new(Authority::new("unused".into())), report);
    let start_passt = || -> Ready<_> { panic!("a frame has passed") };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.expect("a runtime needs only a few descriptors").block_on(async {
        let (guest, link) = UnixStream::pair().expect("a pair needs only two descriptors");
        let _ = tokio::join!(filter.run(link, start_passt), play_guest(guest, input));
        let (guest, connection) = io::duplex(4096);
        tokio::join!(proxy::serve(filter.0.clone(), connection, 443), play_guest(guest, input));
    });
    is_understood.load(Relaxed)
}

/// Writes `input`, and reads all that comes back.
async fn play_guest(stream: impl AsyncRead + AsyncWrite, input: &[u8]) {
    let ((mut reader, mut writer), mut sink) = (io::split(stream), io::sink());
    let write = async { (writer.write_all(input).await, writer.shutdown().await) };
    let _ = tokio::join!(write, io::copy(&mut reader, &mut sink));
}

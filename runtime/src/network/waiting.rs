//! The listeners of a VM that has no process, in which clients wait for it to wake.

use std::future::pending;
use std::net::{TcpListener, UdpSocket};

use futures::future::select_all;
use mvm_wire::Fd;
use nix::sys::socket::{self, SockType, sockopt};

use crate::process::readable;

/// Waits until a connection or a datagram is waiting at one of `listeners`. It takes none of them.
pub(crate) async fn wait_for_client(listeners: &[Fd]) {
    if listeners.is_empty() {
        return pending().await;
    }
    let wait = async |listener: &Fd| {
        while readable(listener).await.is_err() {
            tokio::time::sleep(mvm_wire::ACCEPT_RETRY_DELAY).await;
        }
    };
    select_all(listeners.iter().map(|listener| Box::pin(wait(listener)))).await;
}

/// Closes the connections and drops the datagrams that are waiting.
pub(crate) fn turn_clients_away(listeners: &[Fd]) {
    /// More than a listener's backlog. It ends the loop while new clients keep coming.
    const MOST: usize = 4096;
    for listener in listeners.iter().cloned() {
        if socket::getsockopt(&listener, sockopt::SockType) == Ok(SockType::Datagram) {
            if let Ok(socket) = listener.into_owned::<UdpSocket>()
                && socket.set_nonblocking(true).is_ok()
            {
                (0..MOST).map_while(|_| socket.recv(&mut []).ok()).for_each(drop);
            }
        } else if let Ok(listener) = listener.into_owned::<TcpListener>()
            && listener.set_nonblocking(true).is_ok()
        {
            listener.incoming().take(MOST).map_while(Result::ok).for_each(drop);
        }
    }
}

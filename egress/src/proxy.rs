//! Serves one connection to the proxy: finds the server's name in it, and connects to that server.

use std::io::{self, Cursor, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, DuplexStream, copy_bidirectional};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::domain::HostName;
use crate::filter::{Policy, Shared};
use crate::greeting::Greeting;
use crate::{Reason, http};

/// How long a client may take to name its server. One that waits for the server to speak never does.
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub(crate) async fn serve(shared: Arc<Shared>, mut guest: DuplexStream, port: u16) {
    let mut seen = Vec::new();
    let greeting = timeout(GREETING_TIMEOUT, Greeting::read(&mut guest, &mut seen)).await;
    let Ok(Some(greeting)) = greeting else {
        return shared.refusals.note(Reason::ServerName, format_args!(":{port}"));
    };
    let (reader, writer) = tokio::io::split(guest);
    let guest = tokio::io::join(Cursor::new(seen).chain(reader), writer);
    let served = match greeting {
        Greeting::Tls(name) => serve_tls(shared, guest, name, port).await,
        Greeting::NoTls => http::serve(shared, guest, port, None).await,
    };
    // The guest sees its connection end, as it would if the server had failed.
    served.unwrap_or_else(|error| tracing::debug!("a guest's connection has failed: {error}"));
}

/// Passes the connection on unchanged, unless the name has a secret.
async fn serve_tls(
    shared: Arc<Shared>,
    mut guest: impl Stream,
    name: HostName,
    port: u16,
) -> io::Result<()> {
    let has_secret = |policy: &Policy| policy.rules.secrets_for(&name).next().is_some();
    check_name(&shared, &name, port)?;
    if has_secret(&shared.policy.borrow()) {
        let (acceptor, connector) = shared.authority.intercept(&name)?;
        let guest = timeout(GREETING_TIMEOUT, acceptor.accept(guest)).await??;
        return http::serve(shared, guest, port, Some((name, connector))).await;
    }
    let (mut server, revoked) = connect(&shared, &name, port).await?;
    let mut policy = shared.policy.subscribe();
    tokio::select! {
        copied = copy_bidirectional(&mut guest, &mut server) => copied.map(drop),
        () = revoked => Ok(()),
        // The guest's next connection gets the secret.
        _ = policy.wait_for(has_secret) => Ok(()),
    }
}

/// Fails with `PermissionDenied` unless the rules let the guest reach this name.
pub(crate) fn check_name(shared: &Shared, name: &HostName, port: u16) -> io::Result<()> {
    if shared.policy.borrow().rules.permit_name(name, port) {
        return Ok(());
    }
    Err(refuse(shared, Reason::ServerName, &format!("{name}:{port}")))
}

/// Reports a refusal, and returns its error.
pub(crate) fn refuse(shared: &Shared, reason: Reason, destination: &str) -> io::Error {
    shared.refusals.note(reason, destination);
    io::Error::new(ErrorKind::PermissionDenied, format!("the VM may not reach {destination}"))
}

/// Resolves a name that `check_name` has passed, and connects to the first permitted address that
/// answers. The future ends once the rules no longer permit that connection.
pub(crate) async fn connect(
    shared: &Shared,
    name: &HostName,
    port: u16,
) -> io::Result<(TcpStream, impl Future<Output = ()> + Send + use<>)> {
    let addresses = lookup_host((name.as_str(), port)).await?;
    let mut last_error = None;
    for address in addresses {
        let (SocketAddr::V4(address), name) = (address, name.clone()) else { continue };
        let is_permitted = move |Policy { rules, egress }: &Policy| {
            rules.permit_name(&name, port)
                && rules.permit_resolved(egress, &name, (*address.ip(), port))
        };
        if !is_permitted(&shared.policy.borrow()) {
            continue;
        }
        match async { timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await? }.await {
            Ok(server) => {
                server.set_nodelay(true)?;
                let mut policy = shared.policy.subscribe();
                return Ok((
                    server,
                    async move { drop(policy.wait_for(|it| !is_permitted(it)).await) },
                ));
            }
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error
        .unwrap_or_else(|| refuse(shared, Reason::ResolvedAddress, &format!("{name}:{port}"))))
}

//! The server's routes, and its start in the background.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::middleware::from_fn;
use axum::routing::{get, post};
use axum::serve::ListenerExt;

use crate::error::Code;
use crate::process::routes as process;
use crate::{
    PORT, PROGRAM, SERVE, WARM_PATH, caller, filesystem, metrics, transfer, volume, watch,
};

/// Opens the port, and gives it to a server in a process group of its own. So a client can connect as
/// soon as this process has ended.
pub(crate) fn start_in_background() -> io::Result<()> {
    let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(()),
        listener => listener?,
    };
    let mut command = Command::new(PROGRAM);
    command.arg(SERVE).current_dir("/").process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().map(drop)
}

/// Serves the listener that is its standard input.
pub(crate) fn serve() -> io::Result<()> {
    // When memory runs out, the kernel is to kill a command, and not the way to all of them.
    let _ = std::fs::write(crate::process::OOM_SCORE, "-1000");
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::spawn(metrics::keep_sampling());
        let listener = tokio::net::TcpListener::from_std(listener)?;
        axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router()).await
    })
}

fn router() -> Router {
    Router::new()
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::resize))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/CloseStdin", post(process::close_input))
        .route("/process.Process/SendSignal", post(process::signal))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_folder))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/metrics/history", get(metrics::history))
        .route("/volume/path", get(volume::stat).patch(volume::update).delete(volume::remove))
        .route("/volume/dir", get(volume::list).post(volume::make_folder))
        .route("/volume/file", get(volume::download).put(volume::upload))
        .fallback(async |uri: Uri| {
            Code::Unimplemented.error(format!("mvm does not support {}", uri.path()))
        })
        .layer(from_fn(caller::check_token))
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route(WARM_PATH, get(process::warm))
}

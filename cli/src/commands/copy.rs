//! `cp`.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_agent::archive;
use mvm_wire::stream::{Frame, Reader, Writer};
use mvm_service::types::CopyFiles;
use mvm_store::Name;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{exec, success};
use crate::client::Client;
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, source: &OsStr, target: &OsStr) -> Result<ExitCode> {
    let (vm, copied) = match (split(source), split(target)) {
        ((None, from), (Some(vm), to)) => {
            from.metadata().with_context(|| format!("cannot read {}", from.display()))?;
            let request = CopyFiles { path: to, name: archive::name_of(&from) };
            let (reader, socket) = client.upgrade(&format!("/vms/{vm}/copy-in"), &request).await?;
            (vm, spawn_blocking(move || send(&from, reader, &socket)))
        }
        ((Some(vm), from), (None, to)) => {
            let (name, to) = (archive::name_of(&from), path::absolute(to)?);
            let request = CopyFiles { path: from, name: None };
            let (reader, _) = client.upgrade(&format!("/vms/{vm}/copy-out"), &request).await?;
            (vm, spawn_blocking(move || receive(reader, &to, name.as_deref())))
        }
        _ => {
            output::complain(
                &"one side must be VM:PATH, and the other a path here; start that with ./ if it holds a colon",
            );
            return Ok(ExitCode::from(2));
        }
    };
    exec::explain(client, &vm, copied.await?.map_err(Into::into)).await?;
    out.show(&json!({ "name": vm }), |_| String::new()).map(success)
}

fn split(text: &OsStr) -> (Option<Name>, PathBuf) {
    let bytes = text.as_bytes();
    let in_vm = bytes.iter().position(|&byte| byte == b':').and_then(|colon| {
        let name = str::from_utf8(&bytes[..colon]).ok()?.parse().ok()?;
        Some((Some(name), OsStr::from_bytes(&bytes[colon + 1..]).into()))
    });
    in_vm.unwrap_or_else(|| (None, text.into()))
}

fn send(source: &Path, reader: impl Read, socket: &UnixStream) -> io::Result<()> {
    let sent = archive::pack(source, Writer(socket, Frame::Input))
        .and_then(|()| Frame::Input(Vec::new()).write_to(socket));
    match sent {
        Err(error)
            if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Err(error)
        }
        // A guest that takes no more has said why.
        _ => io::copy(&mut Reader::new(reader), &mut io::sink()).map(drop),
    }
}

fn receive(reader: impl Read, target: &Path, name: Option<&Path>) -> io::Result<()> {
    // If the guest has nothing to send, that is no fault of the target.
    let mut reader = io::BufReader::new(Reader::new(reader));
    io::BufRead::fill_buf(&mut reader)?;
    archive::unpack(reader, target, name, archive::Links::AreReplaced)
}

//! `mvm cp`: copies files into or out of a VM, as an archive streamed to or from the guest's agent.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_agent::archive;
use mvm_api::{CopyFiles, Name};
use mvm_client::{Client, Stream};
use mvm_wire::stream::{Frame, Reader, Writer};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{exec, success};
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, source: &OsStr, target: &OsStr) -> Result<ExitCode> {
    let (vm, copied) = match (split_vm_path(source), split_vm_path(target)) {
        ((None, from), (Some(vm), to)) => {
            from.metadata().with_context(|| format!("cannot read {}", from.display()))?;
            let request = CopyFiles { path: to, name: archive::name_of(&from) };
            let Stream { reader, writer } = client.copy_into_vm(&vm, &request).await?;
            (vm, spawn_blocking(move || send(&from, reader, &writer)))
        }
        ((Some(vm), from), (None, to)) => {
            let (name, to) = (archive::name_of(&from), path::absolute(to)?);
            let request = CopyFiles { path: from, name: None };
            let reader = client.copy_out_of_vm(&vm, &request).await?.reader;
            (vm, spawn_blocking(move || receive(reader, &to, name.as_deref())))
        }
        _ => {
            output::print_error(
                &"one side must be VM:PATH, and the other a path here; start that with ./ if it holds a colon",
            );
            return Ok(ExitCode::from(2));
        }
    };
    exec::explain_broken_stream(client, &vm, copied.await?.map_err(Into::into)).await?;
    out.show(&json!({ "name": vm }), |_| String::new()).map(success)
}

/// Splits `VM:PATH`. Text that does not start with a valid name and a colon is a path on the host.
fn split_vm_path(text: &OsStr) -> (Option<Name>, PathBuf) {
    let bytes = text.as_bytes();
    let in_vm = bytes.iter().position(|&byte| byte == b':').and_then(|colon| {
        let name = str::from_utf8(&bytes[..colon]).ok()?.parse().ok()?;
        Some((Some(name), OsStr::from_bytes(&bytes[colon + 1..]).into()))
    });
    in_vm.unwrap_or_else(|| (None, text.into()))
}

/// Streams `source` to the guest as an archive, and waits until the guest has unpacked it.
fn send(source: &Path, reader: impl Read, socket: &UnixStream) -> io::Result<()> {
    let sent = archive::pack(source, Writer(socket, Frame::Input))
        .and_then(|()| Frame::Input(Vec::new()).write_to(socket));
    match sent {
        Err(error)
            if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Err(error)
        }
        // If the guest closed the stream early, its `Exit` frame says why.
        _ => io::copy(&mut Reader::new(reader), &mut io::sink()).map(drop),
    }
}

/// Unpacks the archive that the guest streams into `target`.
fn receive(reader: impl Read, target: &Path, name: Option<&Path>) -> io::Result<()> {
    // Wait for the first data here, so that an error in the guest is not blamed on the target.
    let mut reader = io::BufReader::new(Reader::new(reader));
    io::BufRead::fill_buf(&mut reader)?;
    archive::unpack(reader, target, name, archive::Links::AreReplaced)
}

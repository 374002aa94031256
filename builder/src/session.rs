//! Runs `buildah.sh` in a builder VM: sends it the build's files, and receives the image.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use mvm_client::api::{Exec, Process};
use mvm_client::{Frame, FrameWriter, Stream, StreamReader};
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::base::Base;
use crate::context::{self, IgnoreRules};
use crate::log::Log;
use crate::vm::BuilderVm;
use crate::{Build, Error, Result};

const SCRIPT: &str = include_str!("buildah.sh");
const LAYER: &str = "layer.tar";

/// Writes the image to `folder`, as `docker save` would.
pub(crate) async fn run(
    vm: &BuilderVm,
    build: Build,
    (bases, ignored): (Vec<Base>, IgnoreRules),
    folder: &Path,
    mut log: Log,
) -> Result<()> {
    let script = ["sh", "-c", SCRIPT, "build"].map(String::from).into_iter().chain(flags(&build));
    let Stream { reader, writer } = vm.client.exec_stream(&vm.name, &exec(script)).await?;
    let layer =
        File::create(folder.join(LAYER)).map_err(Error::system("create the image's file"))?;
    let exchange = move || {
        let (sent, received) = thread::scope(|scope| {
            let sender = scope.spawn(|| send(&build, &bases, &ignored, &writer));
            let received = receive(reader, layer, &mut log);
            let _ = writer.shutdown(Shutdown::Both);
            (sender.join().unwrap_or(Ok(())), received)
        });
        // A script that has failed stops reading, and its own error says more.
        if let Some(cause) = sent
            .err()
            .filter(|it| ![ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].contains(&it.kind()))
        {
            return Err(Error::system("read the context")(cause));
        }
        received
            .map_err(Error::system("receive the image"))?
            .map_err(|message| log.failure(&build.dockerfile, &message))
    };
    let diff_id =
        spawn_blocking(exchange).await.map_err(|cause| Error::Builder(cause.to_string()))??;
    let command = ["cat", "/work/config.json"].map(String::from).into_iter();
    let config = serde_json::from_str::<Value>(
        &vm.client.exec_in_vm(&vm.name, &exec(command)).await?.stdout,
    );
    let config = config
        .map_err(|cause| Error::Builder(format!("the image's settings are not valid: {cause}")))?;
    let config = json!({
        "architecture": config["architecture"],
        "os": config["os"],
        "config": config["config"],
        "rootfs": {"diff_ids": [format!("sha256:{diff_id}")]},
    });
    let manifest = json!([{"Config": "config.json", "Layers": [LAYER]}]);
    [("config.json", config), ("manifest.json", manifest)]
        .iter()
        .try_for_each(|(name, json)| fs::write(folder.join(name), json.to_string()))
        .map_err(Error::system("write the image's settings"))
}

fn exec(command: impl Iterator<Item = String>) -> Exec {
    Exec {
        process: Process { command: command.collect(), ..Process::default() },
        ..Exec::default()
    }
}

fn flags(build: &Build) -> Vec<String> {
    let dockerfile = &build.dockerfile;
    let arguments =
        dockerfile.arguments.iter().map(|(name, value)| format!("--build-arg={name}={value}"));
    let secrets = build
        .secrets
        .keys()
        .enumerate()
        .map(|(number, id)| format!("--secret=id={id},src=/secrets/{number}"));
    let target = dockerfile.target.as_ref().map(|stage| format!("--target={stage}"));
    let no_cache = (!build.reuses_steps).then(|| "--no-cache".to_owned());
    arguments.chain(secrets).chain(target).chain(no_cache).collect()
}

/// Sends the script its input. After a failure it closes the stream, so that no part is built.
fn send(
    build: &Build,
    bases: &[Base],
    ignored: &IgnoreRules,
    socket: &UnixStream,
) -> io::Result<()> {
    let mut tar =
        tar::Builder::new(BufWriter::with_capacity(64 << 10, FrameWriter(socket, Frame::Input)));
    tar.follow_symlinks(false);
    tar.sparse(false);
    let dockerfile = build.dockerfile.with_ids(&Vec::from_iter(bases.iter().map(|base| &*base.id)));
    let mut files = vec![("work/Dockerfile".to_owned(), dockerfile.into_bytes())];
    for base in bases {
        files.extend(
            base.files()
                .map(|(name, bytes)| (format!("work/bases/{}/{name}", base.layer_id), bytes)),
        );
    }
    let secrets = build.secrets.values().enumerate();
    files.extend(secrets.map(|(number, bytes)| (format!("secrets/{number}"), bytes.clone())));
    let append = |(path, bytes): (String, Vec<u8>)| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o600);
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, path, &bytes[..])
    };
    let sent = files.into_iter().try_for_each(append);
    sent.and_then(|()| context::pack(&build.context, ignored, Path::new("work/context"), &mut tar))
        .inspect_err(|_| drop(socket.shutdown(Shutdown::Both)))?;
    tar.into_inner()?.flush()?;
    Frame::Input(Vec::new()).write_to(socket)
}

/// Writes the script's output to `layer`. Returns its digest, or the agent's message if the script fails.
fn receive(
    mut reader: StreamReader,
    mut layer: File,
    log: &mut Log,
) -> io::Result<Result<String, String>> {
    let mut digest = Context::new(&SHA256);
    loop {
        match Frame::read_from(&mut reader)? {
            Frame::Output(bytes) => {
                digest.update(&bytes);
                layer.write_all(&bytes)?;
            }
            Frame::Error(bytes) => log.write(&bytes),
            Frame::Exit { status: 0, .. } => return Ok(Ok(hex::encode(digest.finish()))),
            Frame::Exit { message, .. } => return Ok(Err(message)),
            _ => {}
        }
    }
}

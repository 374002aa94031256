//! Runs `buildah.sh` in a builder VM: sends it the build's files, and has the daemon store the image.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use mvm_client::api::{CommitImage, Exec, ExportImage, ImageImported, Name, Process};
use mvm_client::{Frame, FrameWriter, Stream, StreamReader};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::task::spawn_blocking;

use crate::base::Base;
use crate::context::{Context, ContextFile};
use crate::log::{Log, Sink};
use crate::vm::BuilderVm;
use crate::{Build, Error, Result};

const SCRIPT: &str = include_str!("buildah.sh");
const MAX_CONFIGURATION: usize = 1 << 20;

/// What the script writes to its standard output.
#[derive(Deserialize)]
struct Configuration {
    config: Option<Map<String, Value>>,
}

pub(crate) async fn run(
    vm: &BuilderVm,
    build: Build,
    bases: Vec<Base>,
    sink: Sink,
) -> Result<ImageImported> {
    let command = ["sh", "-c", SCRIPT, "build"].map(String::from).into_iter().chain(flags(&build));
    let process = Process { command: command.collect(), ..Process::default() };
    let exec = Exec { process, ..Exec::default() };
    let Stream { reader, writer } = vm.client.exec_stream(&vm.name, &exec).await?;
    let (inputs, mut log) = (inputs(&build, &bases), Log::new(sink, &build.dockerfile, &bases));
    let Build { name, previous, dockerfile, context, .. } = build;
    let exchange = move || {
        let (sent, received) = thread::scope(|scope| {
            let sender = scope.spawn(|| send(inputs, context, &writer));
            let received = receive(reader, &mut log);
            let _ = writer.shutdown(Shutdown::Both);
            (sender.join().unwrap_or(Ok(())), received)
        });
        // A script that has failed stops reading, and its own error says more.
        let is_hang_up = |it: &io::Error| {
            matches!(it.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
        };
        if let Some(cause) = sent.err().filter(|it| !is_hang_up(it)) {
            return Err(Error::system("read the context")(cause));
        }
        let ended = received.map_err(Error::system("follow the build"))?;
        ended.map_err(|message| log.failure(&dockerfile, &message))
    };
    let output =
        spawn_blocking(exchange).await.map_err(|cause| Error::Builder(cause.to_string()))??;
    store(vm, name, previous, &output).await
}

async fn store(
    vm: &BuilderVm,
    name: Name,
    previous: Option<Name>,
    configuration: &[u8],
) -> Result<ImageImported> {
    let Configuration { config } = serde_json::from_slice(configuration)
        .map_err(|cause| Error::Builder(format!("the image's settings are not valid: {cause}")))?;
    let export = ExportImage {
        command: ["cat", "/work/files.tar"].map(String::from).into(),
        config: config.unwrap_or_default(),
        source: "a Dockerfile".to_owned(),
        previous,
    };
    let request = CommitImage { name, force: true, export: Some(export) };
    Ok(vm.client.commit_vm(&vm.name, &request).await?)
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

/// The files that the script needs besides the context, by their paths in the VM.
fn inputs(build: &Build, bases: &[Base]) -> Context {
    let dockerfile = build.dockerfile.with_ids(&Vec::from_iter(bases.iter().map(|base| &*base.id)));
    let mut files = vec![("work/Dockerfile".to_owned(), dockerfile.into_bytes())];
    for base in bases {
        let place = |(name, bytes)| (format!("work/bases/{}/{name}", base.layer_id), bytes);
        files.extend(base.files().map(place));
    }
    let secrets = build.secrets.values().enumerate();
    files.extend(secrets.map(|(number, bytes)| (format!("secrets/{number}"), bytes.clone())));
    let file = |(path, bytes)| ContextFile::new(path, 0o600, bytes);
    Context::of_files(files.into_iter().map(file).collect())
}

/// Sends the script its input. After a failure it closes the stream, so that no part is built.
fn send(inputs: Context, context: Context, socket: &UnixStream) -> io::Result<()> {
    let mut tar =
        tar::Builder::new(BufWriter::with_capacity(64 << 10, FrameWriter(socket, Frame::Input)));
    tar.follow_symlinks(false);
    tar.sparse(false);
    let sent = inputs.pack(Path::new(""), &mut tar);
    sent.and_then(|()| context.pack(Path::new("work/context"), &mut tar))
        .inspect_err(|_| drop(socket.shutdown(Shutdown::Both)))?;
    tar.into_inner()?.flush()?;
    Frame::Input(Vec::new()).write_to(socket)
}

/// Returns the script's standard output, or the agent's message if the script fails.
fn receive(mut reader: StreamReader, log: &mut Log) -> io::Result<Result<Vec<u8>, String>> {
    let mut output = Vec::new();
    loop {
        match Frame::read_from(&mut reader)? {
            Frame::Output(_) if output.len() > MAX_CONFIGURATION => {
                return Err(io::Error::other("the image's settings are over 1 MiB"));
            }
            Frame::Output(bytes) => output.extend(bytes),
            Frame::Error(bytes) => log.write(&bytes),
            Frame::Exit { status: 0, .. } => return Ok(Ok(output)),
            Frame::Exit { message, .. } => return Ok(Err(message)),
            _ => {}
        }
    }
}

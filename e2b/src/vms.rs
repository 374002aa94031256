//! The steps on VMs that sandboxes, templates and volumes share.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroU16;
use std::path::PathBuf;

use axum::body::Body;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mvm_client::api::{
    ConnectToPort, CopyFiles, Exec, Instance, Labels, Name, Process, RunVm, VolumeMount,
};
use mvm_client::{Client, Frame, FrameReader, FrameWriter, MAX_METADATA, Stream};
use mvm_envd::Settings;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::Options;
use crate::error::{Error, Result};
use crate::network::Egress;

/// The label of each VM and snapshot of the gateway's. Its value says what that is for.
const LABEL: &str = "mvm.e2b";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Size {
    pub cpus: u32,
    pub memory_bytes: u64,
}

pub(crate) struct Vms {
    pub client: Client,
    /// The name of the store's key, or empty. Gateways with different keys cannot share a name there.
    pub store_key: String,
    pub envd: PathBuf,
    /// The private ranges that the operator has opened.
    pub allow: Vec<String>,
    pub ready_timeout_ms: Option<u64>,
}

pub(crate) fn labels(purpose: &str) -> Labels {
    Labels([(LABEL.to_owned(), purpose.to_owned())].into())
}

impl Vms {
    pub fn new(options: &Options) -> Self {
        let Options { builder, envd, allow, ready_timeout_ms, .. } = options;
        Self {
            client: builder.client.clone(),
            store_key: builder.key.as_ref().map(|key| key.0.clone()).unwrap_or_default(),
            envd: envd.clone(),
            allow: allow.clone(),
            ready_timeout_ms: *ready_timeout_ms,
        }
    }

    /// The settings of a VM that has only its name, its timeouts and a network if `egress` is given.
    pub fn instance(
        &self,
        name: &Name,
        purpose: &str,
        egress: Option<&Egress>,
    ) -> Result<Instance> {
        let mut instance = Instance {
            name: Some(name.clone()),
            labels: labels(purpose),
            ready_timeout_ms: self.ready_timeout_ms,
            ..Instance::default()
        };
        egress.map_or(Ok(()), |egress| egress.apply(&self.allow, &mut instance))?;
        Ok(instance)
    }

    /// Boots an image without its command, which is what E2B does.
    pub async fn boot(
        &self,
        image: &Name,
        size: Size,
        volumes: Vec<VolumeMount>,
        instance: Instance,
    ) -> Result<()> {
        let request = RunVm {
            instance,
            image: Some(image.clone()),
            memory_bytes: Some(size.memory_bytes),
            cpus: Some(size.cpus),
            volumes,
            entrypoint: Some(Vec::new()),
            ..RunVm::default()
        };
        Ok(self.client.run_vm(&request).await.map(drop)?)
    }

    /// Copies `mvm-envd` into a guest, and starts it. Running programs cannot be written to, so one that
    /// is there already stays.
    pub async fn install_envd(&self, vm: &Name, volumes: &[&str]) -> Result<()> {
        if self.start_envd(vm, volumes).await.is_ok() {
            return Ok(());
        }
        let (request, program) =
            (CopyFiles { path: mvm_envd::PROGRAM.into(), name: None }, self.envd.clone());
        let Stream { reader, writer } = self.client.copy_into_vm(vm, &request).await?;
        let copy = move || {
            let mut archive = tar::Builder::new(BufWriter::with_capacity(
                64 << 10,
                FrameWriter(&writer, Frame::Input),
            ));
            archive.append_path_with_name(&program, "item")?;
            archive.into_inner()?.flush()?;
            Frame::Input(Vec::new()).write_to(&writer)?;
            io::copy(&mut FrameReader::new(reader), &mut io::sink())
        };
        spawn_blocking(copy).await.map_err(Error::internal)??;
        self.start_envd(vm, volumes).await
    }

    /// `volumes` are the paths at which the default user is to write.
    pub async fn start_envd(&self, vm: &Name, volumes: &[&str]) -> Result<()> {
        let process = Process {
            command: [mvm_envd::PROGRAM, mvm_envd::START]
                .iter()
                .chain(volumes)
                .map(|it| it.to_string())
                .collect(),
            workdir: Some("/".into()),
            user: Some("0:0".to_owned()),
            ..Process::default()
        };
        let exec = Exec {
            process,
            terminal: None,
            timeout_ms: Some(self.ready_timeout_ms.unwrap_or(60_000)),
        };
        match self.client.exec_in_vm(vm, &exec).await? {
            ended if ended.exit_code == 0 => Ok(()),
            ended => Err(Error::invalid(format!(
                "the sandbox's server did not start: {:.500}",
                ended.error.unwrap_or(ended.stderr)
            ))),
        }
    }

    /// Opens an HTTP connection to a port of a guest. A sleeping VM is woken.
    pub async fn connect(&self, vm: &Name, port: u16) -> Result<SendRequest<Body>> {
        let port =
            NonZeroU16::new(port).ok_or_else(|| Error::invalid("a sandbox has no port 0"))?;
        let tunnel = self.client.connect_to_vm(vm, &ConnectToPort { port }).await?;
        // Some small servers know a header only in its usual case.
        let handshake =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(tunnel));
        let (sender, connection) = handshake.await.map_err(|_| no_answer(port.get()))?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }
}

pub(crate) fn no_answer(port: u16) -> Error {
    Error::new(StatusCode::BAD_GATEWAY, format!("nothing answers on port {port} of the sandbox"))
}

/// A VM's `metadata_base64`.
pub(crate) fn metadata(settings: &Settings) -> Result<Option<String>> {
    match serde_json::to_vec(settings).map_err(Error::internal)? {
        json if json.len() > MAX_METADATA => Err(Error::invalid(format!(
            "a sandbox's variables have at most {} KiB",
            MAX_METADATA >> 10
        ))),
        json => Ok(Some(BASE64_STANDARD.encode(json))),
    }
}

//! Answers the requests on a running VMM's control socket.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Duration;

use mvm_wire::{Channel, ExitRecord, Fd};
use parking_lot::{Mutex, RwLock};

use super::{REVISION, Request, Status, VERSION, output};
use crate::capture::CaptureState;
use crate::confine::ThreadRole;
use crate::devices::Forward;
use crate::disk::{BlockBackend, Drive};
use crate::error::{Context, Result};
use crate::machine::Machine;
use crate::{CaptureRequest, LazyMemory, Links, Overlay};

/// How long a fork waits before it frees the previous fork's layers. Freeing takes a core, which
/// the new children need first.
const FREEING_DELAY: Duration = Duration::from_millis(20);

/// A running machine, with what the requests on its control socket need.
pub(super) struct Server {
    pub machine: Machine,
    /// Kept for a new page handler, if the first one dies.
    lazy: Option<LazyMemory>,
    captures: CaptureState,
    /// The machine's links and forwarded listeners, kept for a VM that replaces this one.
    links: Mutex<(Links, Vec<Fd>)>,
    /// Read-locked by each request that may make the guest end, until its reply is sent. The
    /// process takes the write lock before it exits, so those callers see their success.
    pub replying: RwLock<()>,
}

impl Server {
    pub fn new(machine: Machine, lazy: Option<LazyMemory>, links: Links) -> Self {
        let (captures, replying) = Default::default();
        Self { machine, lazy, captures, links: Mutex::new((links, Vec::new())), replying }
    }

    /// Serves the control socket. Each request gets a thread, so that a long capture holds up no
    /// other request.
    pub fn accept(self: Arc<Self>, listener: UnixListener, exits: &Sender<ExitRecord>) {
        let failure = mvm_wire::accept_all(listener, move |stream| {
            let channel = Channel::new(stream, VERSION);
            // If the caller has gone, there is no one to tell.
            let _ = self.answer(&channel).or_else(|error| channel.refuse(error.kind(), &error));
        });
        let _ =
            exits.send(ExitRecord::failure(format!("the VMM's control socket failed: {failure}")));
    }

    /// Reads one request from `channel`, and answers it.
    fn answer(&self, channel: &Channel) -> Result<()> {
        let Machine { vcpus, devices, console, .. } = &self.machine;
        let request = channel.receive()?;
        let moves_guest = matches!(
            request,
            Request::ConsoleInput(_)
                | Request::Resume
                | Request::Relink(_)
                | Request::PressCtrlAltDel
        );
        let _replying = moves_guest.then(|| self.replying.read());
        let replied = match request {
            Request::Status => channel.reply(&Status {
                activity: vcpus.activity(),
                limits: devices.limits(),
                balloon: devices.balloon(),
                revision: REVISION,
                is_stalled_on_parent: self.machine.ram().is_stalled_on_parent(),
                clients: devices.clients(),
            }),
            Request::SetLimits(limits) => channel.reply(&devices.set_limits(&limits)),
            Request::SetBalloon(pages) => channel.reply(&devices.set_balloon(pages)?),
            Request::TrimBootMemory { is_booting } => channel
                .reply(&self.machine.ram().trim_boot_memory(is_booting, || self.machine.freeze())?),
            Request::SurveyBootMemory => channel.reply(&self.machine.ram().survey_boot_memory()?),
            Request::WaitUntilFilled => channel.reply(&self.machine.ram().wait_until_filled()?),
            Request::FlushDisks => {
                let flushed = devices.writable_disks.iter().try_for_each(|disk| disk.flush());
                channel.reply(&flushed.context("flush a disk")?)
            }
            Request::Usage => channel.reply(&devices.usage()),
            Request::SwapDrive(index, drive) => channel
                .reply(&devices.swap_drive(index, Drive::new(drive).context("open a drive")?)?),
            Request::CompleteConnect(connect_request, socket) => channel
                .reply(&devices.complete_connect(connect_request, socket.map(owned).transpose()?)),
            Request::Pause => channel.reply(&vcpus.pause()?),
            Request::Resume => channel.reply(&vcpus.resume()),
            Request::ConsoleInput(bytes) => channel.reply(&devices.console_input(&bytes)),
            Request::ConsoleNotifier => channel.reply(&console.notifier()),
            Request::LazyMemory => channel.reply(&self.lazy),
            Request::Connect { socket, port, greeting, is_client: true } => {
                channel.reply(&devices.connect_client(owned(socket)?, port, greeting.into_vec())?)
            }
            Request::Connect { socket, port, greeting, is_client: false } => {
                channel.reply(&devices.connect(owned(socket)?, port, greeting.into_vec())?)
            }
            Request::Forward { listener, port, greeting } => {
                self.links.lock().1.push(listener.clone());
                let (listener, greeting) = (owned(listener)?, greeting.into_vec());
                channel.reply(&devices.forward(Forward { listener, port, greeting })?)
            }
            Request::ForwardDatagrams { socket, port, greeting } => {
                self.links.lock().1.push(socket.clone());
                channel.reply(&devices.forward_datagrams(socket, port, greeting.into_vec())?)
            }
            Request::RecordOutput(agent) => {
                let (agent, console) = (owned(agent)?, console.clone());
                ThreadRole::Device
                    .spawn("output", move || drop(output::record(&agent, &console)))?;
                channel.reply(&())
            }
            Request::Links => channel.reply(&self.links.lock().clone()),
            Request::Relink(links) => {
                devices.relink(links.clone())?;
                self.links.lock().0 = links;
                channel.reply(&vcpus.resume())
            }
            Request::ReplaceUplink(uplink) => {
                devices.replace_uplink(uplink.clone())?;
                self.links.lock().0.uplink = Some(uplink);
                channel.reply(&())
            }
            Request::SetHostAddresses(addresses) => {
                channel.reply(&devices.set_host_addresses(addresses))
            }
            Request::Capture(request) => return self.capture(channel, request),
            Request::Fork(overlays) => return self.fork(channel, overlays),
            Request::Checkpoint(request) => {
                channel.reply(&self.captures.checkpoint(&self.machine, request)?)
            }
            Request::ConnectTcp { socket, port, is_client } => {
                channel.reply(&devices.connect_tcp(owned(socket)?, port, is_client)?)
            }
            Request::ForwardTcp { listener, port } => {
                self.links.lock().1.push(listener.clone());
                channel.reply(&devices.forward_tcp(owned(listener)?, port)?)
            }
            Request::SetMetadata(bytes) => channel.reply(&devices.set_metadata(bytes.into_vec())),
            Request::SetInterfaceLimits(index, limits) => {
                channel.reply(&devices.set_interface_limits(index, limits)?)
            }
            Request::BalloonStats => channel.reply(&devices.balloon_stats()?),
            Request::SetBalloonStatsInterval(seconds) => {
                channel.reply(&devices.set_balloon_stats_interval(seconds)?)
            }
            Request::PressCtrlAltDel => channel.reply(&devices.press_ctrl_alt_del()?),
            Request::PrepareCapture => channel.reply(&self.captures.prepare(&self.machine)?),
        };
        Ok(replied?)
    }

    fn fork(&self, channel: &Channel, overlays: Vec<Overlay>) -> Result<()> {
        // If the caller has gone, there is no one to tell.
        let share = |forked| drop(channel.reply(&forked));
        let _cleanup = self.captures.fork(&self.machine, overlays, share)?;
        thread::sleep(FREEING_DELAY);
        Ok(())
    }

    /// Serves a capture, which lasts until the caller closes the connection.
    fn capture(&self, channel: &Channel, request: CaptureRequest) -> Result<()> {
        let (captured, active) = self.captures.snapshot(&self.machine, request)?;
        let replied = channel.reply(&captured);
        // This closes the VMM's copy of the page stream, so the holder process ends when the
        // caller's copy closes.
        drop(captured);
        if replied.is_ok()
            && let Ok(label) = channel.receive()
        {
            channel.reply(&self.captures.keep(label, &active))?;
            let _ = channel.stream().read(&mut [0]);
        }
        Ok(())
    }
}

pub(super) fn owned<T: From<OwnedFd>>(fd: Fd) -> Result<T> {
    fd.into_owned().context("copy a descriptor")
}

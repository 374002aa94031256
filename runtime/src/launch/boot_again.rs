//! Boots a VM that has ended on the files that it has left: to run its command again, or only to
//! reach the files.

use std::path::PathBuf;
use std::time::SystemTime;

use mvm_agent::protocol::Request;
use mvm_api::{Instance, Restored};
use mvm_linux::Kernel;
use mvm_store::StoreConfig;
use mvm_vmm::DiskChanges;
use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::Launcher;
use super::boot::{BootSource, allow_for_zeroing, ready_check};
use super::boot_files;
use super::instance::InstanceSettings;
use super::load::{MachineTemplate, Predecessor};
use super::ready::{self, Startup};
use super::start::{MachineSource, Start};
use crate::disks;
use crate::error::{Error, Result};
use crate::guest::AGENT_REVISION_2;
use crate::observer::StartKind;
use crate::record::Record;
use crate::stopwatch::Stopwatch;
use crate::vm::{Continuation, Vm, VmView};
use crate::volumes::ClaimGuard;

/// What a boot on old files is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Run,
    ReadFiles,
    WriteFiles,
}

impl Launcher {
    /// Fails if `vm` could not boot again once it has ended.
    pub(crate) async fn check_bootable(&self, vm: &VmView, kernel: Option<PathBuf>) -> Result<()> {
        let (kernel, initrd) =
            (self.choose_kernel(vm, kernel)?, vm.record.source.boot.initrd.clone());
        let open = move || {
            boot_files::open_kernel(&kernel)?;
            initrd.iter().try_for_each(|path| boot_files::open_initrd(path).map(drop))
        };
        spawn_blocking(open).await?
    }

    /// Returns the kernel with which `vm` is to boot again, or says why it cannot.
    fn choose_kernel(&self, vm: &VmView, kernel: Option<PathBuf>) -> Result<PathBuf> {
        let (name, source) = (vm.name.clone(), &vm.record.source);
        let has_lost_disks =
            !source.has_disk_indexes && source.layout.disks.iter().any(|it| !it.0.read_only);
        let own = source.boot.kernel.clone();
        if !vm.has_agent() {
            let problem =
                |why: &str| Error::Invalid(format!("the VM {name} cannot start again: {why}"));
            return match kernel.or(own) {
                _ if has_lost_disks => Err(problem("only a VM that runs an image keeps its disks")),
                kernel => kernel.ok_or_else(|| problem("it was restored, so give its --kernel")),
            };
        }
        if has_lost_disks || vm.record.agent_revision < AGENT_REVISION_2 {
            return Err(Error::OldGuest { name, lacks: "keep its files after its end" });
        }
        // An upgrade of the distribution's kernel removes the old one.
        let kernel = kernel.or(own.filter(|path| path.exists()));
        Ok(kernel.map_or_else(|| Kernel::find().map(|kernel| kernel.image), Ok)?)
    }

    /// Runs the command of `vm`, which has ended in `view`, again. The caller has its transition lock.
    /// If the guest does not get ready, the VM has ended again.
    pub(crate) async fn boot_again(
        &self,
        vm: &Vm,
        view: &VmView,
        kernel: Option<PathBuf>,
        store: Option<StoreConfig>,
        restarts: u32,
    ) -> Result<()> {
        let (mut watch, mut settings) = (Stopwatch::start(), self.settings_of(view)?);
        let (template, claims) =
            self.template_for_old_files(view, kernel, store, &mut settings, Purpose::Run).await?;
        let startup = Startup {
            boot: view.has_agent().then_some(Request::BootAgain),
            starts_command: view.has_agent(),
            check: ready_check(&template.source.boot, view.console().end()?)?,
        };
        let place = self.registry.reserve_unnamed("starting")?;
        let (started, old) = (Some(SystemTime::now()), Record::clone(&view.record));
        settings.previous =
            Some(Record { started, restarts, sleep: None, managed_by: None, ..old }.into());
        let (machine, pending) = self.load(&template, &place, &settings, true, &mut watch).await?;
        drop(template);
        let readiness = startup.first_stage(&machine.record);
        let booting =
            vm.continue_with(Continuation { machine, after: view.clone(), readiness }).await?;
        drop(claims);

        let restore_ms = watch.total_ms();
        if let Err(error) = ready::make_ready(vm, &booting, &settings, pending, startup).await {
            let vmm = booting.vmm()?;
            let reason = error.to_string().lines().next().unwrap_or_default().to_owned();
            vmm.dir().note_exit(&ExitRecord::failure(reason));
            vmm.process().kill().await;
            return Err(error);
        }
        watch.lap("identify");
        let (name, pid, ports) =
            (view.name.clone(), booting.record.pid, booting.record.instance.ports.clone());
        let (ready_ms, phases) = (watch.total_ms(), watch.phases);
        self.observer.vm_started(
            StartKind::Boot,
            &Restored { name, pid, ports, restore_ms, ready_ms, phases },
        );
        self.listen_for_guest_actions(vm);
        Ok(())
    }

    /// Boots an unnamed VM whose agent has mounted the files of `ended`, and runs no command. With
    /// `writes`, its volumes are claimed. The caller has the transition lock, and must stop the VM.
    pub(crate) async fn boot_for_files(
        &self,
        ended: &VmView,
        store: Option<StoreConfig>,
        writes: bool,
    ) -> Result<(Vm, Vec<ClaimGuard>)> {
        let Instance { ready_timeout_ms, fault_timeout_ms, .. } = ended.record.instance;
        let instance = Instance { ready_timeout_ms, fault_timeout_ms, ..Instance::default() };
        let mut settings = InstanceSettings::new(instance, 1, true, self.settings.load()?)?;
        let purpose = if writes { Purpose::WriteFiles } else { Purpose::ReadFiles };
        let (template, claims) =
            self.template_for_old_files(ended, None, store, &mut settings, purpose).await?;
        let startup = Startup { boot: Some(Request::BootAgain), ..Startup::default() };
        let place = self.registry.reserve_unnamed("files")?;
        let start = Start { startup, ..Start::new(MachineSource::Template(&template), place) };
        Ok((self.start(start, &settings, Stopwatch::start()).await?.vm, claims))
    }

    async fn template_for_old_files(
        &self,
        vm: &VmView,
        kernel: Option<PathBuf>,
        store: Option<StoreConfig>,
        settings: &mut InstanceSettings,
        purpose: Purpose,
    ) -> Result<(MachineTemplate, Vec<ClaimGuard>)> {
        let mut source = vm.record.source.clone();
        source.boot.kernel = Some(self.choose_kernel(vm, kernel)?);
        (source.layout.memory, source.base_id, source.forked_from) = (None, None, None);
        if vm.has_agent() {
            allow_for_zeroing(settings, source.layout.config);
        }
        let BootSource { cpu, guest, modules, .. } =
            self.boot_source(&source.boot, vm.has_agent()).await?;
        // The kernel may be another, so the last disk gets that kernel's modules.
        let modules = modules.zip(source.layout.disks.len().checked_sub(1)).map(
            |((shape, content), last)| {
                source.layout.disks[last] = (shape, None);
                (last, content)
            },
        );
        let (mut claims, mut bases, mut store_reads): (Vec<_>, Vec<_>, _) = Default::default();
        if let Some(store) = self.reopen_store(&mut source, store).await? {
            let takes_claims = purpose != Purpose::ReadFiles;
            claims = self.volumes.attach(&store, &mut source, &vm.name, takes_claims).await?;
            (bases, store_reads) =
                self.open_bases(&store, &source.layout, None, None, &settings.host).await?;
        }
        // A private copy of a volume starts out as the volume is now.
        let copies = source.volumes.iter().filter(|volume| volume.claim.is_none());
        let resets: Vec<_> =
            copies.map(|volume| (volume.disk, DiskChanges::default())).chain(modules).collect();
        let folders = self.registry.disks(&vm.dir, &source)?;
        let reset =
            move || resets.into_iter().try_for_each(|(disk, changes)| folders.reset(disk, changes));
        spawn_blocking(reset).await??;
        let template = MachineTemplate {
            cpu,
            guest,
            disks: disks::plan(&source.layout, bases, Vec::new()),
            source,
            store_reads: Mutex::new(store_reads),
            predecessor: Some(Predecessor {
                dir: vm.dir.clone(),
                passes_log_on: purpose == Purpose::Run,
                changed_pages: None,
            }),
        };
        Ok((template, claims))
    }
}

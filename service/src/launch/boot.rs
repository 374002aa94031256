use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mvm_store::ContentHash;
use mvm_vmm::{BootFiles, MachineConfig};
use regex::bytes::Regex;
use tokio::task::spawn_blocking;

use super::vmm::NewVmm;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::RunVm;
use crate::vm::{Record, Vm};

const DEFAULT_MEMORY: u64 = 512 << 20;
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// Boots a VM, and waits until it is ready.
pub(crate) async fn run(host: &Host, request: RunVm) -> Result<Arc<Vm>> {
    let memory = request.memory_bytes.unwrap_or(DEFAULT_MEMORY);
    let config = MachineConfig::new(memory, request.cpus.unwrap_or(1))?;
    let ready = request.ready_line.as_deref().map(Regex::new).transpose();
    let ready = ready.map_err(|error| Error::Invalid(format!("bad ready line: {error}")))?;
    let reservation = match request.name {
        Some(name) => host.vms.reserve(name)?,
        None => host.vms.reserve_like("vm")?,
    };
    let cache = host.home.kernel_cache();
    let open = move || open_boot_files(&request.kernel, request.initrd.as_deref(), &cache);
    let (boot, family) = spawn_blocking(open).await??;
    let cpu = host.cpu().await?.model.clone();

    let vmm = NewVmm::spawn(host, reservation).await?;
    vmm.step(move |setup, files| setup.boot(files, config, cpu, &boot, request.cmdline)).await?;
    let record = Record { family: Some(family), ..vmm.record(config) };
    let vm = vmm.start(record, Arc::default(), None).await?;

    let limit = request.ready_timeout_ms.map_or(READY_TIMEOUT, Duration::from_millis);
    if let Some(pattern) = ready
        && let Err(error) = vm.wait_for_line(&pattern, limit).await
    {
        host.vms.stop(&vm).await;
        return Err(error);
    }
    Ok(vm)
}

/// Also gives the VM's family. That is only a hint, so the files' starts and sizes will do.
fn open_boot_files(
    kernel: &Path,
    initrd: Option<&Path>,
    cache: &Path,
) -> Result<(BootFiles, ContentHash)> {
    let mut file = open_regular("use the kernel", kernel)?;
    mvm_vmm::check_kernel(&file)
        .map_err(|why| Error::Invalid(format!("{} is {why}", kernel.display())))?;
    let initrd = initrd.map(|path| open_regular("use the initramfs", path)).transpose()?;

    let mut sample = Vec::new();
    for file in [&file].into_iter().chain(&initrd) {
        let read = file.take(4096).read_to_end(&mut sample).and_then(|_| file.metadata());
        sample.extend(read.map_err(Error::system("read the boot files"))?.len().to_le_bytes());
    }
    match mvm_linux::cached_elf(&file, cache).and_then(|elf| elf.map(File::open).transpose()) {
        Ok(Some(elf)) if mvm_vmm::check_kernel(&elf).is_ok() => file = elf,
        Ok(_) => {}
        Err(error) => tracing::warn!("{} must unpack itself: {error}", kernel.display()),
    }
    Ok((BootFiles { kernel: file, initrd }, ContentHash::of(&sample)))
}

fn open_regular(action: &'static str, path: &Path) -> Result<File> {
    let open = || {
        if path.is_relative() {
            return Err(io::Error::other("the path must be absolute"));
        }
        // Opening a FIFO would otherwise wait for a writer.
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    };
    open().map_err(Error::file(action, path))
}

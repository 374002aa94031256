//! `mvm doctor`: checks what this host can do, and gives a remedy for each failed check. It starts
//! no daemon and changes nothing.

mod isolation;

use std::env;
use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use mvm_daemon::{Config, Home};
use mvm_vmm::CpuModel;
use serde::Serialize;

use super::exit_status;
use crate::output::{self, Output};
use crate::store_choice::StoreChoice;

#[derive(Serialize)]
struct Diagnosis {
    /// Whether VMs can be run, saved and restored.
    ok: bool,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    remedy: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// VMs can run, but some features will not work.
    Warning,
    Failed,
}

impl Check {
    /// Makes a check from a probe's result. If the error's message ends in its own hint, that hint
    /// is cut off, because `remedy` replaces it.
    fn of(
        name: &'static str,
        result: Result<String>,
        on_failure: Status,
        remedy: &'static str,
    ) -> Self {
        match result {
            Ok(detail) => Self { name, status: Status::Ok, detail, remedy: None },
            Err(error) => {
                let message = error.to_string();
                let detail = ["; `mvm doctor` gives the remedy", "; run `mvm setup`"]
                    .iter()
                    .find_map(|hint| Some(message.split_once(hint)?.0))
                    .unwrap_or(&message);
                Self { name, status: on_failure, detail: detail.to_owned(), remedy: Some(remedy) }
            }
        }
    }
}

pub async fn run(out: Output, choice: Result<StoreChoice>) -> Result<ExitCode> {
    use Status::{Failed, Warning};
    let uffd =
        mvm_vmm::check_userfaultfd().map(|()| "can serve KVM's faults on shared memory".to_owned());
    let mut checks = vec![
        Check::of(
            "programs",
            programs(),
            Failed,
            "keep mvm, mvm-vmm, mvm-uffd-handler, mvm-agent and mvm-envd in one folder",
        ),
        Check::of("kvm", kvm(), Failed, kvm_remedy()),
        Check::of(
            "userfaultfd",
            uffd.map_err(Into::into),
            Failed,
            "on Linux 6.1 or later, `sudo setfacl -m u:$USER:rw /dev/userfaultfd`; \
             from 5.14 on, `sudo sysctl vm.unprivileged_userfaultfd=1`",
        ),
        Check::of("linux guests", linux_guests(), Warning, "run Linux guests inside `mvm lab`"),
        Check::of(
            "images",
            images(),
            Warning,
            "run `mvm setup`, or install e2fsprogs and set MVM_LINUX",
        ),
        Check::of(
            "--net out",
            passt(),
            Warning,
            "run `mvm setup`, or put such a passt on the PATH",
        ),
        Check::of(
            "lab",
            mvm_lab::check().map_err(Into::into),
            Warning,
            "run `mvm setup`, or install QEMU and a static busybox and set MVM_LINUX",
        ),
        store_check(store(choice).await),
    ];
    checks.extend(isolation::checks());
    let diagnosis = Diagnosis { ok: checks.iter().all(|check| check.status != Failed), checks };
    let shown = out.show(&diagnosis, |diagnosis| {
        output::table(diagnosis.checks.iter().flat_map(|check| {
            let status = format!("{:?}", check.status).to_lowercase();
            let remedy = check
                .remedy
                .map(|remedy| [String::new(), String::new(), format!("remedy: {remedy}")]);
            [[check.name.to_owned(), status, check.detail.clone()]].into_iter().chain(remedy)
        }))
    });
    exit_status(shown, diagnosis.ok)
}

fn programs() -> Result<String> {
    let program = env::current_exe()?;
    for name in ["mvm-vmm", "mvm-uffd-handler", "mvm-agent", "mvm-envd"] {
        ensure!(
            program.with_file_name(name).is_file(),
            "{name} is not beside {}",
            program.display()
        );
    }
    Ok(format!("version {}, {}", env!("CARGO_PKG_VERSION"), program.display()))
}

fn kvm() -> Result<String> {
    let cpu = CpuModel::of_host()?;
    let scaling = if CpuModel::host_scales_tsc()? { "with" } else { "without" };
    Ok(format!("{}, TSC at {} kHz, {scaling} scaling", cpu.vendor(), cpu.tsc_khz))
}

fn kvm_remedy() -> &'static str {
    match OpenOptions::new().read(true).write(true).open("/dev/kvm").map_err(|error| error.kind()) {
        Err(ErrorKind::PermissionDenied) => "`sudo usermod -aG kvm $USER`, and log in again",
        _ => "turn on virtualization in the firmware or the cloud instance, or use `mvm lab`",
    }
}

fn linux_guests() -> Result<String> {
    ensure!(
        mvm_lab::kvm_boots_linux(),
        "there is no VT-x or SVM here, so KVM cannot boot stock Linux"
    );
    Ok("KVM has hardware virtualization".to_owned())
}

fn images() -> Result<String> {
    Ok(format!(
        "Linux {}, {}",
        mvm_linux::Kernel::find()?.release,
        mvm_runtime::find_mke2fs()?.display()
    ))
}

fn passt() -> Result<String> {
    Ok(mvm_runtime::find_passt()?.display().to_string())
}

fn store_check(result: Result<String>) -> Check {
    let cause = result.as_ref().err().and_then(|it| it.downcast_ref::<mvm_store::Error>());
    let remedy = if cause.is_some_and(mvm_store::Error::is_store_away) {
        "mount the store, or bring it back; if it was deleted on purpose, run `mvm store forget`"
    } else {
        "correct --store, MVM_STORE, config.toml or AWS_*"
    };
    Check::of("store", result, Status::Failed, remedy)
}

async fn store(choice: Result<StoreChoice>) -> Result<String> {
    let home = Home::from_env()?;
    let store = choice?.open(&home, &Config::load(&home)?).await?;
    Ok(format!(
        "{} can be read; snapshots: {}",
        store.config().url,
        store.list().await?.headers.len()
    ))
}

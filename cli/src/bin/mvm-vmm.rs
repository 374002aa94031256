//! The `mvm-vmm` program. The daemon starts one for each VM.

fn main() -> std::process::ExitCode {
    mvm_vmm::serve()
}

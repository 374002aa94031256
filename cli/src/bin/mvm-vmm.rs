fn main() -> std::process::ExitCode {
    mvm_vmm::serve()
}

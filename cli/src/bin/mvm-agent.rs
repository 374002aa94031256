fn main() -> std::process::ExitCode {
    mvm_agent::init()
}

fn main() -> std::process::ExitCode {
    mvm::main()
}

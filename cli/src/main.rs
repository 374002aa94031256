//! The `mvm` program. All its code is in the library, which the other programs here use too.

fn main() -> std::process::ExitCode {
    mvm::main()
}

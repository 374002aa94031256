//! The `mvm-envd` program, which `mvm e2b` runs in each sandbox.

fn main() -> std::process::ExitCode {
    mvm_envd::main()
}

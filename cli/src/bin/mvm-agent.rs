//! The `mvm-agent` program, which is PID 1 in a guest that runs an image.

#[global_allocator]
static ALLOCATOR: mvm_agent::ZeroingAllocator = mvm_agent::ZeroingAllocator;

fn main() -> std::process::ExitCode {
    mvm_agent::init()
}

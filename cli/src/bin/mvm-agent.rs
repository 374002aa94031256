#[global_allocator]
static ALLOCATOR: mvm_agent::ZeroingAllocator = mvm_agent::ZeroingAllocator;

fn main() -> std::process::ExitCode {
    mvm_agent::init()
}

//! Fuzz targets for the parsers of what a store holds. `fuzz/run` fuzzes them, and the test here
//! replays `fuzz/corpus/`, which has their seeds and each input that has ever failed.

#![forbid(unsafe_code)]

use mvm_store::fuzz::{manifest, map, pack};
use mvm_vmm::MachineState;

/// Says whether the input was taken.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 4] =
    [("pack", pack), ("map", map), ("manifest", manifest), ("state", state)];

fn state(input: &[u8]) -> bool {
    let Ok(state) = MachineState::decode(input) else { return false };
    let _ = (
        state.disks(),
        state.has_agent(),
        state.msrs_in_use().count(),
        state.cpu.vendor(),
        state.config.pages(),
    );
    let encoded = state.encode();
    assert!(MachineState::decode(&encoded).is_ok_and(|again| again.encode() == encoded));
    true
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    #[test]
    fn no_input_of_the_corpus_panics_and_each_seed_is_taken() {
        for (name, target) in super::TARGETS {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
            let mut seeds = 0;
            for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
                let is_taken = target(&fs::read(entry.path()).unwrap());
                if entry.file_name().to_string_lossy().starts_with("seed") {
                    assert!(is_taken, "{entry:?}");
                    seeds += 1;
                }
            }
            assert!(seeds > 0, "{name}");
        }
    }
}

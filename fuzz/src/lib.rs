//! Fuzz targets for all code that reads from a store or a guest.
//!
//! `fuzz/run` fuzzes them. The test here replays `fuzz/corpus/`, which has their seeds and each
//! input that has ever failed.

#![forbid(unsafe_code)]

use std::io;

use mvm_agent::protocol::{GuestAction, Request, Step, VERSION};
use mvm_store::fuzz::{manifest, map, pack};
use mvm_vmm::MachineState;
use mvm_vmm::fuzz::{balloon, block, net, rng, vsock};
use mvm_wire::frame;
use mvm_wire::stream::{Frame, Reader};
use serde::de::DeserializeOwned;

/// Runs one input, and returns whether it was accepted as well-formed. A finding is a panic.
pub type Target = fn(&[u8]) -> bool;

/// Each target, by the name of its folder in `fuzz/corpus/`.
pub const TARGETS: &[(&str, Target)] = &[
    ("pack", pack),
    ("map", map),
    ("manifest", manifest),
    ("state", state),
    ("agent", agent),
    ("egress", mvm_egress::fuzz::filter),
    ("virtio-balloon", balloon),
    ("virtio-blk", block),
    ("virtio-net", net),
    ("virtio-rng", rng),
    ("virtio-vsock", vsock),
];

/// Reads the input as each message of the agent's protocol, and as a command's stream.
fn agent(input: &[u8]) -> bool {
    fn reads<T: DeserializeOwned>(bytes: &[u8]) -> bool {
        frame::read::<T>(VERSION, bytes).is_ok()
    }
    let message = [&VERSION.to_le_bytes(), &input.len().to_le_bytes()[..4], input].concat();
    let readers = [
        reads::<Request>,
        reads::<Result<(), String>>,
        reads::<Result<String, String>>,
        reads::<Result<Step, String>>,
        reads::<Result<GuestAction, String>>,
    ];
    let is_message = readers.map(|reads| reads(input) | reads(&message)).contains(&true);
    let mut rest = input;
    while let Ok(frame) = Frame::read_from(&mut rest) {
        assert!(
            !matches!(frame, Frame::Exit { message, .. } if message.contains(char::is_control))
        );
    }
    is_message | io::copy(&mut Reader::new(input), &mut io::sink()).is_ok()
}

/// Decodes the input as a machine's saved state, and checks that encoding it again is stable.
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

//! Runs the commands in `docs/guides`, and checks that they print what the guides show.
//!
//! The commands come from the Markdown itself, so a guide cannot drift from its test. `long` has the
//! test of each guide, with the stand-ins that it uses.

mod long;
mod markdown;
mod shell;

use std::fs;
use std::path::{Path, PathBuf};

use self::markdown::{Step, output_matches};
use self::shell::Shell;

/// A text in a guide, and what the test puts in its place in both commands and output.
type Substitution = (&'static str, String);

fn guides_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/guides")
}

fn read_steps(guide: &str) -> Vec<Step> {
    markdown::steps(&fs::read_to_string(guides_folder().join(guide)).unwrap())
}

/// Runs all of a guide's commands in order, each in the shell for its prompt. It continues after a
/// mismatch, and fails at the end with a report of all mismatches.
fn check_guide(guide: &str, shells: &mut [(&str, Shell)], substitutions: &[Substitution]) {
    let substitute = |text: &str| {
        substitutions.iter().fold(text.to_owned(), |text, (from, to)| text.replace(*from, to))
    };
    let steps = read_steps(guide);
    let mut mismatches = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let (command, shown) = (substitute(&step.command), substitute(&step.output));
        let shell =
            shells.iter_mut().find(|(prompt, _)| step.prompt.is_empty() || *prompt == step.prompt);
        let (status, real) = shell.expect("the test has a shell for each prompt").1.run(&command);

        // A command must succeed, unless the guide shows mvm's error or goes on to print the status.
        let must_fail = shown.starts_with("mvm: ")
            || steps.get(index + 1).is_some_and(|next| next.command == "echo $?");
        if status.is_none_or(|status| (status != 0) != must_fail) || !output_matches(&shown, &real)
        {
            let expected = if must_fail { "failure" } else { "success" };
            mismatches.push(format!(
                "{guide}:{}: {command}\n--- expected {expected}, with:\n{shown}\
                 --- got the status {status:?}, with:\n{real}",
                step.line
            ));
        }
        if status.is_none() {
            mismatches.push("That command did not end, so the rest were not run.".to_owned());
            break;
        }
    }
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n\n"));
}

#[test]
fn every_guide_has_commands_and_a_test_that_runs_them() {
    for entry in fs::read_dir(guides_folder()).unwrap() {
        let guide = entry.unwrap().file_name().into_string().unwrap();
        assert!(!read_steps(&guide).is_empty(), "{guide} has no console block");
        let call = format!("check_guide({guide:?},");
        let tests: String = include_str!("long.rs").split_whitespace().collect();
        assert!(tests.contains(&call), "no test in tests/guides/long.rs runs {guide}");
    }
}

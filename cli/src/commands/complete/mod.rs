//! Completes the names of VMs, snapshots and volumes in a shell.
//!
//! The shell's script runs `mvm __complete WORD...` with the words up to the cursor. If a name belongs
//! there, that prints the names that fit. Otherwise it fails, and clap's static completions take over.

use std::env;
use std::ffi::OsString;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use serde_json::Value;

use crate::args::Cli;
use crate::output;

pub const ARGUMENT: &str = "__complete";
/// How long a shell may be kept waiting for a daemon or a store.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Adds the completion of names to the script that clap has made for `shell`.
pub(super) fn add_names(shell: Shell, script: String) -> String {
    match shell {
        Shell::Bash => script + "\n" + include_str!("names.bash"),
        Shell::Fish => script + include_str!("names.fish"),
        Shell::Zsh => {
            let functions = format!("\n{}_mvm_arguments() {{", include_str!("names.zsh"));
            script.replacen("\n_mvm() {", &functions, 1)
        }
        _ => script,
    }
}

pub fn run(words: &[OsString]) -> ExitCode {
    let words: Vec<String> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let Some((current, before)) = words.split_last() else { return ExitCode::FAILURE };
    let Some(listing) = listing_for(before).filter(|_| !current.starts_with('-')) else {
        return ExitCode::FAILURE;
    };
    let items = list(&listing).unwrap_or_default();
    let names = items.iter().filter_map(|item| item["name"].as_str());
    // A remote daemon's answer ends up on the user's command line.
    let fits = |name: &&str| name.starts_with(current) && name.parse::<mvm_api::Name>().is_ok();
    let lines: String = names.filter(fits).map(|name| format!("{name}\n")).collect();
    output::write_stdout(lines.as_bytes()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Runs a command that lists something, without letting it start a daemon.
fn list(arguments: &[String]) -> Option<Vec<Value>> {
    let mut command = tokio::process::Command::new(env::current_exe().ok()?);
    command.arg("--json").args(arguments).env("MVM_AUTOSTART", "off");
    command.stdin(Stdio::null()).kill_on_drop(true);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
    let output = runtime.block_on(async { tokio::time::timeout(TIMEOUT, command.output()).await });
    serde_json::from_slice(&output.ok()?.ok()?.stdout).ok()
}

/// The arguments that list the names which may follow `words`, if names may follow them.
fn listing_for(words: &[String]) -> Option<Vec<String>> {
    let mut root = Cli::command();
    root.build();
    let (mut command, mut path, mut positionals) = (&root, Vec::new(), 0);
    let (mut store_flags, mut words) = (Vec::new(), words.iter());
    let argument = loop {
        let Some(word) = words.next() else { break positional(command, positionals)? };
        if word == "--" {
            return None;
        } else if word.starts_with('-') {
            let Some((flag, attached)) = flag_with_value(command, word) else { continue };
            let Some(value) = attached.or_else(|| words.next().map(String::as_str)) else {
                break flag;
            };
            if flag.is_global_set() {
                store_flags.push(format!("--{}={value}", flag.get_long()?));
            }
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
            path.push(command.get_name());
        } else {
            positionals += 1;
        }
    };
    let listing: &[&str] = match (&path[..], argument.get_id().as_str()) {
        (_, "vm" | "vms" | "replace") => &["ps"],
        (["volume", "create"], _) => return None,
        (_, "volume" | "volumes") if argument.is_positional() => &["volume", "list"],
        (_, "snapshot") | (["snapshot", _], "parent" | "names" | "a" | "b") => {
            &["snapshot", "list"]
        }
        (["snapshot", "create" | "import"], _) => return None,
        (["snapshot", _], "name") if argument.is_positional() => &["snapshot", "list"],
        _ => return None,
    };
    Some(listing.iter().map(ToString::to_string).chain(store_flags).collect())
}

/// The positional argument that takes the word after `count` others.
fn positional(command: &Command, count: usize) -> Option<&Arg> {
    let takes_many = |last: &&Arg| last.get_num_args().is_some_and(|it| it.max_values() > 1);
    let repeated = || command.get_positionals().last().filter(takes_many);
    command.get_positionals().nth(count).or_else(repeated)
}

/// The flag in `word` that takes a value, and the value if it is in the same word.
fn flag_with_value<'a>(command: &'a Command, word: &'a str) -> Option<(&'a Arg, Option<&'a str>)> {
    let flags = || command.get_arguments().filter(|flag| flag.get_action().takes_values());
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(a, b)| (a, Some(b)));
        return Some((flags().find(|flag| flag.get_long() == Some(name))?, value));
    }
    word.char_indices().skip(1).find_map(|(position, letter)| {
        let flag = flags().find(|flag| flag.get_short() == Some(letter))?;
        Some((flag, Some(&word[position + letter.len_utf8()..]).filter(|rest| !rest.is_empty())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_offered_only_where_an_existing_one_belongs() {
        for (line, listing) in [
            ("logs -ft --tail 5", "ps"),
            ("--json stop a b", "ps"),
            ("exec -ite A=1 -uroot", "ps"),
            ("snapshot create", "ps"),
            ("snapshot restore s --replace", "ps"),
            ("--store s3://b snapshot diff --key=k a", "snapshot list --store=s3://b --key=k"),
            ("snapshot rm a", "snapshot list"),
            ("snapshot inspect", "snapshot list"),
            ("pool create p --snapshot", "snapshot list"),
            ("", ""),
            ("snapshot", ""),
            ("logs --tail", ""),
            ("inspect vm", ""),
            ("exec vm", ""),
            ("snapshot create vm", ""),
            ("snapshot tag old", ""),
            ("snapshot restore s --name", ""),
        ] {
            let words: Vec<String> = line.split_whitespace().map(str::to_owned).collect();
            assert_eq!(listing_for(&words).unwrap_or_default().join(" "), listing, "{line}");
        }
    }
}

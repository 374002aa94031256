//! The completion of names, through the script that `mvm completions bash` prints.

use std::process::Command;

use crate::support::*;

/// What bash offers at the end of `mvm LINE`.
fn offers(host: &Host, line: &str) -> String {
    let script = r#". <("$0" completions bash)
        COMP_LINE="mvm $1"; COMP_POINT=${#COMP_LINE}
        COMP_WORDS=($COMP_LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _mvm_with_names "$0" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script, MVM, line]).env_clear().envs(host.environment.clone());
    run(bash.current_dir(host.path(""))).trim_end().to_owned()
}

#[test]
fn a_shell_is_offered_the_names_that_exist_and_no_daemon_is_started_for_it() {
    needs_kvm!();
    let host = Host::new();
    assert_eq!(offers(&host, "logs "), "");
    assert!(!host.path("home/run").exists());

    host.boot("web", TINY);
    host.ok("fork web --name worker");
    host.ok("snapshot create web saved");
    assert_eq!(offers(&host, "stop web "), "web worker");
    assert_eq!(offers(&host, "logs -f wo"), "worker");
    assert_eq!(offers(&host, "snapshot restore "), "saved");
    assert_eq!(offers(&host, "--store=empty snapshot restore "), "");
    for shell in ["zsh", "fish"] {
        assert_has(&host.ok(&format!("completions {shell}")), " __complete ");
    }
}

# Completes the names of VMs, snapshots and volumes, and leaves all else to _mvm.
_mvm_with_names() {
    # COMP_WORDS is split at ':' and '=' too, so the line is split here.
    local line=${COMP_LINE:0:COMP_POINT} words names
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    if names=$("${1/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null); then
        read -rd '' -a COMPREPLY <<<"$names"
        compopt +o bashdefault +o default 2>/dev/null
        return 0
    fi
    _mvm "$@"
}

complete -F _mvm_with_names -o bashdefault -o default mvm

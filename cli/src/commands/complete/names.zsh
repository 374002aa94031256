# Completes the names of VMs, snapshots and volumes, and leaves all else to _mvm_arguments.
_mvm() {
    local names
    if names=$(${~${(Q)words[1]}} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null); then
        compadd -- ${(f)names}
    else
        _mvm_arguments "$@"
    fi
}


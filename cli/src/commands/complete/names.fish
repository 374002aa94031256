# Succeeds if a name of a VM, a snapshot or a volume belongs here, and keeps the names that fit.
function __fish_mvm_find_names
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l program $words[1]
    set -e words[1]
    set -g __fish_mvm_names ($program __complete $words "$current" 2>/dev/null)
end

complete -c mvm -f -n __fish_mvm_find_names -a '$__fish_mvm_names'
complete -c mvm -x -n __fish_mvm_find_names -l snapshot -l replace -l parent -a '$__fish_mvm_names'

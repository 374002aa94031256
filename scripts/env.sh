# shellcheck shell=bash
# Where scripts/setup puts what it installs for this user. The other scripts source this.
mvm_data=${XDG_DATA_HOME:-$HOME/.local/share}/mvm
mvm_tools=$mvm_data/tools
export MVM_FIXTURES=$mvm_data/fixtures
export MVM_LINUX=${MVM_LINUX:-$mvm_data/linux}
export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:$mvm_tools
export GOTOOLCHAIN=local

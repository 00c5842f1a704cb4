#!/usr/bin/env bash
# Runs `stepring` with these arguments. It takes the place of the base image's entrypoint, which
# on Ascend sets up CANN.

load() {
    local script=$1
    shift # or the script would take this one's arguments for its own
    [[ ! -e $script ]] || source "$script" "$@"
}
load /usr/local/Ascend/ascend-toolkit/set_env.sh
load "$ASCEND_HOME_PATH/share/info/ascendnpu-ir/bin/set_env.sh"
load /usr/local/Ascend/nnal/atb/set_env.sh "--cxx_abi=${ATB_CXX_ABI:-1}"

# As pid 1, stepring would miss a SIGTERM during its imports. Only the daemon gets the signal,
# since it needs its workers to drain.
exec dumb-init --single-child stepring "$@"

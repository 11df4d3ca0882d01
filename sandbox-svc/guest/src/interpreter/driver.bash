# Runs the guest's commands in one persistent bash. process.rs describes the protocol.
#
# Commands share this shell, so nothing here may depend on their options, functions or aliases. It
# keeps no descriptor open, and opens what it needs by path each time.
# shellcheck shell=bash disable=SC2016,SC2034,SC2064,SC2154

export -n __berth_scratch
__berth_number=0 __berth_status=0 __berth_phase='' __berth_options='' __berth_origin=''

# What the image's start-up files define, apart from exported variables.
# shellcheck source=/dev/null
. "$__berth_scratch/functions"

if [[ -s $__berth_scratch/state ]]; then
    # shellcheck disable=SC2046
    unset $(compgen -e)
    # shellcheck source=/dev/null
    . "$__berth_scratch/state"
    __berth_previous=${OLDPWD-}
    builtin cd -- "$PWD" || PWD=$(pwd -P)
    OLDPWD=$__berth_previous
fi

# Goes to the directory that one command has asked for. If that fails, the command does not run.
__berth_enter() {
    __berth_origin=${PWD:-.} __berth_previous=${OLDPWD-}
    builtin export -n __berth_{origin,previous}
    builtin cd -P -- "$__berth_scratch/cwd" ||
        __berth_source='\builtin echo "Not run: cannot enter its directory" >&2; \builtin false'
}

__berth_save() {
    if [[ $__berth_origin ]]; then
        builtin cd -- "$__berth_origin" || builtin :
        OLDPWD=$__berth_previous __berth_origin=''
        builtin export -n __berth_origin
    fi
    builtin export -p >|"$__berth_scratch/state" || builtin :
}

# Reports on the last command and waits for the next.
__berth_next() {
    __berth_status=$?
    builtin local IFS=' ' TMOUT=0 interrupted=''
    # An interrupt can arrive between any two commands. After this line it has either been recorded
    # or will be ignored.
    __berth_phase=${__berth_phase#running}
    if [[ $__berth_phase == unwinding ]]; then
        interrupted=1
        builtin trap - DEBUG
        # This also unsets -E and -T.
        builtin shopt -u extdebug
        [[ $__berth_options ]] && builtin set "-$__berth_options"
    fi
    __berth_phase=''
    if ((__berth_number)); then
        __berth_save
        builtin printf '%s exit %s\n' "$__berth_number" "$__berth_status" \
            >|"$__berth_scratch/reports" || builtin exit
    fi
    # In POSIX mode, an interrupt that comes too late ends the read.
    until builtin read -r __berth_number __berth_stdin __berth_cwd <"$__berth_scratch/go"; do
        (($? > 128)) || builtin exit
    done
    IFS='' builtin read -r -d '' __berth_source <"$__berth_scratch/source" || builtin :
    [[ -z $__berth_cwd ]] || __berth_enter
    # Flush job notices, or the next command's stderr would list the jobs that were killed. Bash
    # misses a job that dies while it is reporting another, so SIGCHLD makes it check again.
    [[ $interrupted ]] && builtin kill -s CHLD $$ && builtin jobs
    # After `set -a`, every assignment exports, so undo that for our variables.
    builtin export -n __berth_{number,status,stdin,cwd,source,options} __berth_phase=running
}

# Leaves the last command's status in $?, for the next to see.
__berth_begin() {
    [[ $__berth_stdin == /dev/null ]] ||
        builtin printf '%s stdin 0\n' "$__berth_number" >|"$__berth_scratch/reports"
    builtin return "$__berth_status"
}

# Abandons the command but keeps the shell. With extdebug, a DEBUG trap that returns 2 leaves the
# current function or sourced file, and one that returns 1 skips the command that was about to run.
__berth_interrupt='{
if [[ $__berth_phase == running ]]; then
    __berth_phase=unwinding __berth_options=${-//[!eET]/}
    \builtin set +e
    \builtin shopt -s extdebug
    \builtin trap -- "$__berth_unwind" DEBUG
fi; } 2>/dev/null'
__berth_unwind='
if [[ ${FUNCNAME-} == __berth_next ]]; then
    \builtin :
elif [[ ${FUNCNAME-}${BASH_SOURCE-} ]]; then
    __berth_give 2
else
    \builtin trap - DEBUG
    ! \builtin continue 9999
fi'
__berth_give() { builtin return "$1"; }
trap -- "$__berth_interrupt" URG
trap __berth_save EXIT

# Under `set -e`, a command that ends in a failed `a && b` does not end an interactive shell. The
# same holds here, in those versions of bash where `builtin eval` can be tested without switching -e
# off inside it.
__berth_tested=''
set -e
builtin eval '[[ $- == *e* ]]' && __berth_tested='&& ((1))'
set +e

# The outer loop catches a stray `break`.
__berth_loop='while ((1)); do while __berth_next; do { __berth_begin && ((1)); '
__berth_loop+='builtin eval -- "$__berth_source" >|"$__berth_scratch/stdout" 2>|"$__berth_scratch/stderr" '
__berth_loop+="$__berth_tested"'; } <"$__berth_stdin"; done; done'
shopt -s expand_aliases

# Runs the guest's commands in one persistent POSIX shell, for images that have no bash. process.rs
# describes the protocol.
# shellcheck shell=sh disable=SC1091,SC2154

__berth_dir=$__berth_scratch
unset __berth_scratch
__berth_number=0 __berth_origin=''

command . "$__berth_dir/state"
cd -- "$PWD" || PWD=$(pwd -P)

# Goes to the directory that one command has asked for. If that fails, the command does not run.
__berth_enter() {
    __berth_origin=${PWD:-.} __berth_previous=${OLDPWD-}
    command cd -P -- "$__berth_dir/cwd" ||
        command echo 'echo "Not run: cannot enter its directory" >&2; false' >|"$__berth_dir/source"
}

__berth_save() {
    case $__berth_origin in
    ?*)
        command cd -- "$__berth_origin" || :
        OLDPWD=$__berth_previous __berth_origin=''
        ;;
    esac
    export -p >|"$__berth_dir/state"
}

# Reports on the last command and waits for the next.
__berth_next() {
    __berth_status=$?
    case $__berth_number in
    0) ;;
    *)
        __berth_save
        command echo "$__berth_number exit $__berth_status" >|"$__berth_dir/reports" || exit
        ;;
    esac
    IFS=' ' command read -r __berth_number __berth_stdin __berth_cwd <"$__berth_dir/go" || exit
    case $__berth_cwd in
    ?*) __berth_enter ;;
    esac
}

# Leaves the last command's status in $?, for the next to see.
__berth_begin() {
    case $__berth_stdin in
    /dev/null) ;;
    *) command echo "$__berth_number stdin 0" >|"$__berth_dir/reports" ;;
    esac
    return "$__berth_status"
}

trap __berth_save EXIT

# The outer loop catches a stray `break`, and `command` keeps a syntax error from ending the shell.
while :; do
    while __berth_next; do
        {
            __berth_begin && :
            command . "$__berth_dir/source" >|"$__berth_dir/stdout" 2>|"$__berth_dir/stderr"
        } <"$__berth_stdin"
    done
done

# Reads the start-up files as a login shell does, and writes what they define into the folder $1.
# shellcheck shell=sh disable=SC1090,SC1091,SC3044

__berth_out=$1 __berth_path=$PATH
set --
[ -z "${BASH_VERSION-}" ] || __berth_known=$(compgen -v)

# Most systems' /etc/profile replaces PATH with the standard folders. The image's own PATH takes
# their place, so that what the profile adds before or after them stays there.
__berth_mend_path() {
    case :$PATH: in *":$__berth_path:"*) return ;; esac
    __berth_rest=$PATH: __berth_new=: __berth_missing=$__berth_path:
    while [ -n "$__berth_rest" ]; do
        __berth_folder=${__berth_rest%%:*} __berth_rest=${__berth_rest#*:}
        case $__berth_folder in
        /usr/local/sbin | /usr/local/bin | /usr/sbin | /usr/bin | /sbin | /bin)
            __berth_new=$__berth_new$__berth_missing __berth_missing=''
            ;;
        esac
        case $__berth_new in
        *":$__berth_folder:"*) ;;
        *) __berth_new=$__berth_new$__berth_folder: ;;
        esac
    done
    __berth_new=${__berth_new#:}$__berth_missing
    PATH=${__berth_new%:}
}

[ ! -r /etc/profile ] || . /etc/profile
__berth_mend_path
unset -f __berth_mend_path

if [ -z "${BASH_VERSION-}" ]; then
    [ ! -r "$HOME/.profile" ] || . "$HOME/.profile"
else
    __berth_text=''
    for __berth_file in "$HOME/.bash_profile" "$HOME/.bash_login" "$HOME/.profile"; do
        if [ -r "$__berth_file" ]; then
            # shellcheck disable=SC3045
            IFS='' read -r -d '' __berth_text <"$__berth_file"
            . "$__berth_file"
            break
        fi
    done
    # Installers add to ~/.bashrc, whether or not the image has a profile that reads it.
    case $__berth_text in
    *.bashrc*) ;;
    *) [ ! -r "$HOME/.bashrc" ] || . "$HOME/.bashrc" ;;
    esac
    \builtin set +e
    __berth_known=" $__berth_known $(\builtin compgen -e) "
    {
        # Functions may need the new variables that are not exported.
        for __berth_name in $(\builtin compgen -v -X '__berth_*'); do
            case $__berth_name in BASH* | COMP* | FUNCNAME | HIST* | PIPESTATUS | PROMPT_* | PS?) continue ;; esac
            case $__berth_known in *[[:space:]]"$__berth_name"[[:space:]]*) continue ;; esac
            # shellcheck disable=SC2016
            \builtin printf '[ "${%s+set}" ] || ' "$__berth_name"
            \builtin declare -p "$__berth_name"
        done
        # Some functions cannot be parsed without this option.
        \builtin echo 'shopt -s extglob'
        \builtin declare -f
        \builtin shopt -p extglob
        \builtin umask -p
    } >|"$__berth_out/functions"
fi

\unset HISTFILE
\command -p cat /proc/self/environ >|"$__berth_out/variables"

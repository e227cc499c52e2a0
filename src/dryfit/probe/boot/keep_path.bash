# Bash reads this before each script (BASH_ENV). The script sees the PYTHONPATH that it would see without dryfit, and
# the programs that it starts get the probe on theirs, whatever the script has set.

__dryfit_restore() {
    case ":${PYTHONPATH-}:" in
        *":$DRYFIT_BOOT:"*) ;;
        *)
            PYTHONPATH=$DRYFIT_BOOT${PYTHONPATH:+:$PYTHONPATH}
            # Exporting a value that was set for one command would make it outlast the command.
            [[ $(declare -p PYTHONPATH) == "declare -x"* ]] || export PYTHONPATH
            ;;
    esac
}

# Without this, `PYTHONPATH=$PYTHONPATH:lib` would lose the empty entry that puts the current folder on the path.
__dryfit_hide() {
    case $PYTHONPATH in
        "$DRYFIT_BOOT") unset PYTHONPATH ;;
        *) PYTHONPATH=${PYTHONPATH#"$DRYFIT_BOOT:"} ;;
    esac
}

# Prints the program in `NAME=value... program arguments`, or nothing for the shell's own commands.
# Fails where expanding the word could run something.
__dryfit_program() {
    local part='("[^"]*"|'\''[^'\'']*'\''|\$\([^)]*\)|`[^`]*`|[^ "`'\''])'
    local command="^([A-Za-z_][A-Za-z0-9_]*\+?=$part*( +|\$))*($part*)"
    [[ $1 =~ $command ]] || return 1
    case ${BASH_REMATCH[4]} in *[\(\`=\<\>]*) return 1 ;; esac
    eval "set -- ${BASH_REMATCH[4]}"
    case ${1-}:$(type -t "${1-}") in
        exec:* | *:file) [[ $1 =~ ^[A-Za-z0-9_./+@-]+$ ]] && printf %s "$1" ;;
        command:* | builtin:*) return 1 ;;
    esac
}

# `PYTHONPATH=. python ...` sets the variable after the trap has run. A function with the program's name sees that
# value, so one stands in for a single call. In a background job or a pipeline it execs, to keep $! the program's id.
__dryfit_stand_in() {
    local replace="builtin exec $1"
    [[ $1 != exec ]] || replace="builtin exec"
    eval "function $1 {
        {
            unset -f $1
            __dryfit_restore
            case \" $1 \$* \" in *[\\ /]env\\ *) set -- \"\${@/#PYTHONPATH=/PYTHONPATH=\$DRYFIT_BOOT:}\" ;; esac
        } 2>/dev/null
        if { [[ \$BASH_SUBSHELL != $BASH_SUBSHELL ]]; } 2>/dev/null; then $replace \"\$@\"; else command $1 \"\$@\"; fi
    }"
}

__dryfit_before_command() {
    case ${FUNCNAME[1]-} in __dryfit_* | "${__dryfit_standing:-/}") return 0 ;; esac
    [[ -z ${__dryfit_standing-} ]] || unset -f "$__dryfit_standing"
    __dryfit_standing=
    __dryfit_restore
    case $BASH_COMMAND in
        *PYTHONPATH*)
            __dryfit_standing=$(__dryfit_program "$BASH_COMMAND") || return 0
            __dryfit_hide
            [[ -z $__dryfit_standing ]] || __dryfit_stand_in "$__dryfit_standing"
            ;;
    esac
}

if [[ -n ${DRYFIT_BASH_ENV-} && -r $DRYFIT_BASH_ENV ]]; then . "$DRYFIT_BASH_ENV"; fi
if [[ -n ${DRYFIT_BOOT-} ]]; then
    set -o functrace
    # The redirection keeps this out of `set -x`; the last argument leaves $_ as it was.
    trap '{ __dryfit_before_command "$_"; } 2>/dev/null' DEBUG
fi

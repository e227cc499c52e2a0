# Bash reads this before each script (BASH_ENV). It puts the probe back on PYTHONPATH when the script replaces it.

__dryfit_restore() {
    case ":${PYTHONPATH-}:" in
        *":$DRYFIT_BOOT:"*) ;;
        *) export PYTHONPATH="$DRYFIT_BOOT${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
}

# The program in `NAME=value... program arguments`, unless expanding it could run something.
__dryfit_program() {
    local word='("[^"]*"|'\''[^'\'']*'\''|\$\([^)]*\)|`[^`]*`|[^ "`'\''])'
    local command="^([A-Za-z_][A-Za-z0-9_]*=$word* +)*($word+)"
    [[ $1 =~ $command ]] || return
    case ${BASH_REMATCH[3]} in *[\(\`=]*) return ;; esac
    eval "set -- ${BASH_REMATCH[3]}"
    [[ $1 =~ ^[A-Za-z0-9_./+@-]+$ && $(type -t "$1") == file ]] && printf %s "$1"
}

# `PYTHONPATH=. python ...` sets the variable after the trap has run. A function with the program's name sees that
# value, so one stands in for a single call. In a background job or a pipeline it execs, to keep $! the program's id.
__dryfit_stand_in() {
    eval "function $1 {
        { unset -f $1; __dryfit_restore; } 2>/dev/null
        case $1 in env | */env) set -- \"\${@/#PYTHONPATH=/PYTHONPATH=\$DRYFIT_BOOT:}\" ;; esac 2>/dev/null
        if { [[ \$BASH_SUBSHELL != $BASH_SUBSHELL ]]; } 2>/dev/null; then exec $1 \"\$@\"; else command $1 \"\$@\"; fi
    }"
}

__dryfit_before_command() {
    local program
    [[ -z ${__dryfit_standing-} ]] || unset -f "$__dryfit_standing"
    __dryfit_standing=
    __dryfit_restore
    case $BASH_COMMAND in
        *PYTHONPATH=*\ *)
            program=$(__dryfit_program "$BASH_COMMAND") || return 0
            [[ -z $program ]] || __dryfit_stand_in "${__dryfit_standing:=$program}"
            ;;
    esac
}

if [[ -n ${DRYFIT_BASH_ENV-} && -r $DRYFIT_BASH_ENV ]]; then . "$DRYFIT_BASH_ENV"; fi
if [[ -n ${DRYFIT_BOOT-} ]]; then
    set -o functrace
    # The redirection keeps this out of `set -x`; the last argument leaves $_ as it was.
    trap '{ __dryfit_before_command "$_"; } 2>/dev/null' DEBUG
fi

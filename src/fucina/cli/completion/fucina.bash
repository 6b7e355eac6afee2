# Tab completion for fucina in bash.
_fucina() {
    local kind word
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r word _; do COMPREPLY+=("$word"); done
    } < <(_FUCINA_COMPLETE="${COMP_LINE:0:COMP_POINT}" "${1/#\~/$HOME}" 2>/dev/null)

    # `-o default` offers files only where there is no word. macOS's bash 3 has no compopt.
    if [[ $kind != files ]]; then
        compopt +o default 2>/dev/null
        [[ "$(printf %s "${COMPREPLY[@]}")" == *" "* ]] && compopt -o filenames 2>/dev/null
    elif ((${#COMPREPLY[@]})); then
        while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -f -- "$2")
        compopt -o filenames 2>/dev/null  # It quotes spaces.
    fi
    return 0
}
complete -o default -F _fucina fucina

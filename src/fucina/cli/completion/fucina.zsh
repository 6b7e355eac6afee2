# Tab completion for fucina in zsh. Source it.
_fucina() {
    local -a answer offers
    local line found=1
    answer=(${(f)"$(_FUCINA_COMPLETE="${words[1,CURRENT]}" ${~words[1]} 2>/dev/null)"})
    for line in ${answer[2,-1]}; do
        offers+=("${${line/$'\t'/:}%:}")
    done
    compset -P '--[^=]#='
    _describe fucina offers && found=0
    [[ $answer[1] == files ]] && _files && found=0
    return found
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _fucina fucina

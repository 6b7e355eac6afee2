# Tab completion for fucina in fish.
function __fucina_offers
    set -l before (commandline --current-process --cut-at-cursor --tokenize)
    set -l typed (commandline --current-token --cut-at-cursor)
    set -l line (string join -- ' ' (string escape -- $before) "$typed")
    set -l program (string replace --regex -- '^~/' "$HOME/" $before[1])
    set -l answer (env _FUCINA_COMPLETE="$line" $program 2>/dev/null)
    set -l flag (string match --regex -- '^--[^=]*=' "$typed")
    string join -- \n "$flag"$answer[2..-1]
    if test "$answer[1]" = files
        complete --do-complete "'' $typed" # What fish offers for a command that it does not know.
    end
end
complete --command fucina --no-files --arguments '(__fucina_offers)'

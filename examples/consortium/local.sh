#!/usr/bin/env bash
# A standing consortium on this machine: a coordinator and three nodes, all on 127.0.0.1.
# One study is approved by hand, a second by each site's rule, and both are audited.
#
# Usage: local.sh OUT [--stay]
# With --stay, it leaves a third study waiting in the consoles, and runs until it is interrupted.
set -euo pipefail

stay=false out=
for argument in "$@"; do
    case $argument in
        --stay) stay=true ;;
        -*) out= && break ;;
        *) out=$argument ;;
    esac
done
[[ -n $out ]] || { echo "usage: local.sh OUT [--stay]" >&2; exit 2; }
"$(dirname "$0")/prepare.sh" "$out"
cd "$out"
sites=(north south east)
export OMP_NUM_THREADS=1 # four parties share this machine's cores

stop_all() {
    trap '' INT TERM
    kill $(jobs -p) 2> /dev/null || true
    wait
}
trap stop_all EXIT
trap 'exit 130' INT TERM

logged() { # party, pattern: waits until the party's log has it, and prints it
    until grep -o -m 1 -- "$2" "$1/log.txt"; do
        kill -0 "$(< "$1/pid")" 2> /dev/null || { cat "$1/log.txt" >&2; exit 2; }
        sleep 0.2
    done
}
start() { # party, command, settings
    : > "$1/log.txt"
    secure-fed "$2" "$1/$3" 2>> "$1/log.txt" &
    echo $! > "$1/pid"
}
as_analyst() {
    secure-fed "$@" --identity analyst/identity --consortium analyst/consortium.toml \
        --coordinator "$address"
}

# Port 0 takes any free port, and the log says which.
start coordinator serve serve.toml
address=$(logged coordinator 'listening on .*' | cut -d ' ' -f 3)
for site in "${sites[@]}"; do
    { echo "coordinator = \"$address\""; tail -n +2 "$site/node.toml"; } > "$site/node.new"
    mv "$site/node.new" "$site/node.toml"
    start "$site" node node.toml
done

printf '\nThe first study needs a person at each site.\n'
first=$(as_analyst submit analyst/first.toml)
for site in "${sites[@]}"; do
    logged "$site" "$first: waiting" > /dev/null
    secure-fed inbox --node "$site/node.toml"
    secure-fed approve "$first" --node "$site/node.toml" --by "privacy officer"
done
as_analyst studies "$first" --wait --out analyst/first

printf '\nThe second study falls under the rule, so nobody at a site has to do anything.\n'
second=$(as_analyst submit analyst/second.toml)
as_analyst studies "$second" --wait --out analyst/second

# For a joint audit, each site hands over three files of its run.
mkdir audits
for id in "$first" "$second"; do
    cp -r "coordinator/state/studies/$id/run" "audits/$id"
    for site in "${sites[@]}"; do
        logged "$site" "$id: finished" > /dev/null
        mkdir -p "audits/$id/sites/$site"
        cp "$site/state/studies/$id"/run/{ledger.sqlite,run.json,model.safetensors} "audits/$id/sites/$site"
    done
    echo
    secure-fed audit "audits/$id" --study "north/state/studies/$id/study.toml" --html "audits/$id.html"
done
printf "\nNorth's signed log:\n"
secure-fed inbox --log --node north/node.toml
secure-fed budget --identity north/identity

if $stay; then
    third=$(as_analyst submit analyst/third.toml)
    printf '\nA third study, %s, waits for each site. Log in to a console as "officer":\n' "$third"
    for party in "${sites[@]}" coordinator; do
        [[ $party == coordinator ]] || logged "$party" "$third: waiting" > /dev/null
        password=$(secure-fed account officer --config "$party"/[ns]*e.toml | sed -n 's/^Password: //p')
        printf '  %-12s %s  name: officer  password: %s\n' "$party" "$(logged "$party" 'http://.*')" "$password"
    done
    echo "Press Ctrl-C to stop everything."
    wait
fi

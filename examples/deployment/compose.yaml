# local.sh, with each party in a container that sees only its own folder. From this folder:
#
#   export PARTY_USER="$(id -u):$(id -g)" && mkdir out
#   docker compose run --build --rm prepare
#   docker compose up
#   docker compose run --rm --no-deps --entrypoint secure-fed north status run
name: secure-fed-example

x-party: &party
  image: secure-fed:example
  pull_policy: never # a registry's image of this name would be a stranger's
  user: ${PARTY_USER:?set it to the owner of ./out, as UID:GID}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: {OMP_NUM_THREADS: "1"}

x-site: &site
  <<: *party
  depends_on: [coordinator]
  entrypoint: [sh, -c]
  command:
    - >-
      exec secure-fed site study.toml --identity identity --data data.csv
      --coordinator coordinator:8443 --approve "$$(cat approved.txt)" --out run

services:
  prepare:
    <<: *party
    build: ../..
    profiles: [prepare]
    network_mode: none
    entrypoint: [bash, /prepare.sh, /work]
    volumes: ["./out:/work", "./prepare.sh:/prepare.sh:ro"]
  coordinator:
    <<: *party
    command: coordinator study.toml --identity identity --listen 0.0.0.0:8443 --out run --resume
    volumes: ["./out/coordinator:/work"]
  north: {<<: *site, volumes: ["./out/north:/work"]}
  south: {<<: *site, volumes: ["./out/south:/work"]}
  east: {<<: *site, volumes: ["./out/east:/work"]}
  west: {<<: *site, volumes: ["./out/west:/work"]}

networks:
  default: {internal: true} # the parties reach each other, and nothing else

# A standing consortium, with each party in a container that sees only its own folder. From here:
#
#   export PARTY_USER="$(id -u):$(id -g)" && mkdir out
#   docker compose run --build --rm prepare
#   docker compose up --detach
#   docker compose exec north secure-fed account officer      # and so for south and east
#   docker compose exec coordinator secure-fed account officer --config serve.toml
#   docker compose run --rm analyst submit first.toml --coordinator coordinator:8443 --wait
#
# The consoles are at http://127.0.0.1:8440 (the coordinator), and at 8441, 8442 and 8443.
name: secure-fed-consortium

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

x-node: &node
  <<: *party
  command: node node.toml
  restart: unless-stopped

services:
  prepare:
    <<: *party
    build: ../..
    profiles: [tools]
    network_mode: none
    entrypoint: [bash, /prepare.sh, /work, "coordinator:8443"]
    volumes: ["./out:/work", "./prepare.sh:/prepare.sh:ro"]
  analyst:
    <<: *party
    profiles: [tools]
    volumes: ["./out/analyst:/work"]
  coordinator:
    <<: *party
    command: serve serve.toml
    restart: unless-stopped
    volumes: ["./out/coordinator:/work"]
    ports: ["127.0.0.1:8440:8440"]
    networks: [default, north, south, east]
  # Each node shares a network with the coordinator alone.
  north: {<<: *node, volumes: ["./out/north:/work"], ports: ["127.0.0.1:8441:8440"], networks: [north]}
  south: {<<: *node, volumes: ["./out/south:/work"], ports: ["127.0.0.1:8442:8440"], networks: [south]}
  east: {<<: *node, volumes: ["./out/east:/work"], ports: ["127.0.0.1:8443:8440"], networks: [east]}

networks: {north: {}, south: {}, east: {}}

# A swarm on one machine, with its dashboard at http://localhost:8337
#   docker compose -f docker/compose.yaml up --build                 two CPU peers
#   docker compose -f docker/compose.yaml --profile gpu up --build   and a GPU peer
name: distro-swarm

x-node: &node
  build: {context: .., dockerfile: docker/Dockerfile, target: bootstrap}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure
  stop_grace_period: 1m # a peer saves its momentum as it stops

# The address holds the bootstrap's key, which does not exist until its first start.
x-peer: &peer
  <<: *node
  entrypoint: [sh, -ec, 'address=$$(python -I /opt/ask_node.py bootstrap:8337); exec distro-peer join "$$address" "$$@"', sh]
  environment: {DISTRO_NO_PORT_MAP: "true"}
  depends_on:
    bootstrap: {condition: service_healthy}

services:
  bootstrap:
    <<: *node
    command: [host, /etc/distro-swarm/run.toml, --name, bootstrap, --announce, "bootstrap:31337", --no-port-map]
    restart: unless-stopped
    ports: ["127.0.0.1:8337:8337"]
    volumes: ["bootstrap:/data", "./run.toml:/etc/distro-swarm/run.toml:ro"]

  peer-1:
    <<: *peer
    command: [--name, peer-1, --device, cpu]
    volumes: ["peer-1:/data"]

  peer-2:
    <<: *peer
    command: [--name, peer-2, --device, cpu]
    volumes: ["peer-2:/data"]

  peer-gpu:
    <<: *peer
    profiles: [gpu]
    build: {context: .., dockerfile: docker/Dockerfile, target: peer}
    command: [--name, peer-gpu, --device, cuda]
    volumes: ["peer-gpu:/data"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  bootstrap:
  peer-1:
  peer-2:
  peer-gpu:

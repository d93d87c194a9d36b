# Two nodes of two ranks each, on generated data: docker compose --file docker/compose.yaml up
name: recpatch

x-node: &node
  image: recpatch:cpu
  pull_policy: never
  volumes: ["work:/work"]
  depends_on: {data: {condition: service_completed_successfully}}
  stop_grace_period: 2m
  entrypoint: [torchrun, --nnodes=2, --nproc-per-node=2, --max-restarts=3, --rdzv-backend=c10d,
               "--rdzv-endpoint=first:29500", --rdzv-id=demo, --shutdown-timeout=110, -m, recpatch]
  command: [train, configs/demo.yaml]

services:
  data:
    image: recpatch:cpu
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    volumes: ["work:/work"]
    entrypoint: [sh, -c]
    command: ["test -f data/demo/events.csv || recpatch data demo data/demo"]
  first:
    <<: *node
    hostname: first
  second:
    <<: *node
    hostname: second

volumes:
  work:

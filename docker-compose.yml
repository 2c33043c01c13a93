x-common: &common
  build: .
  init: true
  restart: unless-stopped
  user: parsgd
  shm_size: 4gb # for the workers' exchange and Ray's object store; only written pages take memory

x-node-check: &node-check
  test: ["CMD", "test", "-e", "/dev/shm/ready"]
  interval: 3s
  start_period: 1m

services:
  parsgd:
    <<: *common
    command: ["parsgd", "serve", "--host", "0.0.0.0", "--cluster", "head:6379"]
    ports:
      - "127.0.0.1:8000:8000"
    environment:
      # Without one, the service makes its own: docker compose exec parsgd cat token
      PARSGD_TOKEN: ${PARSGD_TOKEN:-}
      PARSGD_CLUSTER_TOKEN_FILE: /secret/cluster-token
    volumes:
      - home:/data
      - secret:/secret:ro
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)
      interval: 5s
      start_period: 3m

  head:
    <<: *common
    command: ["parsgd", "node", "--head", "--host", "head", "--cpus", "0", "--ready-file", "/dev/shm/ready"]
    environment:
      PARSGD_CLUSTER_TOKEN_FILE: /secret/cluster-token # The head makes it at its first start.
    volumes:
      - secret:/secret
    healthcheck: *node-check

  worker:
    <<: *common
    command: ["parsgd", "node", "--join", "head:6379", "--ready-file", "/dev/shm/ready"]
    deploy:
      replicas: 2
    environment:
      PARSGD_CLUSTER_TOKEN_FILE: /secret/cluster-token
    volumes:
      - secret:/secret:ro
      - kernels:/kernels
    depends_on:
      head: {condition: service_healthy}
    healthcheck: *node-check

volumes:
  home:
  kernels:
  secret:

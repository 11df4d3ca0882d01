# Berth on one machine, with PostgreSQL. docs/operations/deployment.md says what to put in .env.

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BUILD_IMAGE: ${BUILD_IMAGE:-rust:1.95-bookworm}
    RUNTIME_IMAGE: ${RUNTIME_IMAGE:-gcr.io/distroless/cc-debian12}

x-service: &service
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 1g
  pids_limit: 1024

services:
  berth:
    <<: *service
    build:
      <<: *build
      target: berth
    ports:
      - "127.0.0.1:${BERTH_PORT:-7420}:7420"
    environment:
      BERTH_DATABASE: postgres://berth:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/berth
      BERTH_REQUIRE_KEYS: "true"
      BERTH_SANDBOX: http://sandbox:7421
      BERTH_SANDBOX_TOKEN: ${BERTH_SANDBOX_TOKEN:?set it in deploy/.env}
      BERTH_VAULT_KEY: ${BERTH_VAULT_KEY:?set it in deploy/.env to the output of openssl rand -base64 32}
      # With no value here, each is taken from the shell or from .env, if it is set there.
      BERTH_MODEL:
      BERTH_OTLP_ENDPOINT:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
    depends_on:
      postgres: { condition: service_healthy }
      sandbox: { condition: service_started }

  # Sandboxes are sibling containers on the host's engine, not nested in this one.
  sandbox:
    <<: *service
    build:
      <<: *build
      target: berth-sandbox
    environment:
      BERTH_TOKEN: ${BERTH_SANDBOX_TOKEN:?set it in deploy/.env}
      BERTH_INSTANCE:
      BERTH_OTLP_ENDPOINT:
    # The group that owns the socket: root under Docker Desktop, docker on Linux.
    group_add: ["${DOCKER_GID:-0}"]
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - sandbox:/var/lib/berth
    depends_on: [base-image]

  # Builds the sandbox image if it is missing, and exits.
  base-image:
    image: berth-base
    build:
      context: base-image
      args:
        BASE: ${DEBIAN_IMAGE:-debian:bookworm-slim}
    command: ["true"]
    network_mode: none
    mem_limit: 64m
    pids_limit: 64

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17-alpine}
    restart: unless-stopped
    environment:
      POSTGRES_USER: berth
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    healthcheck:
      # Check over TCP: on first start, the image runs a temporary server on the Unix socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=berth]
      interval: 2s
      retries: 60
    volumes:
      - postgres:/var/lib/postgresql/data
    mem_limit: 1g
    pids_limit: 512

volumes:
  postgres:
  sandbox:

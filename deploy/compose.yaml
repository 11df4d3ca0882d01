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
      BERTH_CONTEXT_WINDOW:
      BERTH_MODEL_IDLE_TIMEOUT:
      BERTH_OTLP_ENDPOINT:
      # The variables of docs/guides/providers.md. One that names a file also needs a volume.
      ALL_PROXY:
      ANTHROPIC_API_KEY:
      ANTHROPIC_AUTH_TOKEN:
      ANTHROPIC_BASE_URL:
      ANTHROPIC_BEDROCK_MANTLE_BASE_URL:
      ANTHROPIC_CUSTOM_HEADERS:
      ANTHROPIC_FOUNDRY_API_KEY:
      ANTHROPIC_FOUNDRY_BASE_URL:
      ANTHROPIC_FOUNDRY_RESOURCE:
      ANTHROPIC_VERTEX_BASE_URL:
      ANTHROPIC_VERTEX_PROJECT_ID:
      AWS_ACCESS_KEY_ID:
      AWS_BEARER_TOKEN_BEDROCK:
      AWS_CONFIG_FILE:
      AWS_CONTAINER_AUTHORIZATION_TOKEN:
      AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE:
      AWS_CONTAINER_CREDENTIALS_FULL_URI:
      AWS_CONTAINER_CREDENTIALS_RELATIVE_URI:
      AWS_DEFAULT_REGION:
      AWS_EC2_METADATA_DISABLED:
      AWS_PROFILE:
      AWS_REGION:
      AWS_ROLE_ARN:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_SHARED_CREDENTIALS_FILE:
      AWS_WEB_IDENTITY_TOKEN_FILE:
      AZURE_AUTHORITY_HOST:
      AZURE_CLIENT_CERTIFICATE_PATH:
      AZURE_CLIENT_ID:
      AZURE_CLIENT_SECRET:
      AZURE_FEDERATED_TOKEN_FILE:
      AZURE_OPENAI_AD_TOKEN:
      AZURE_OPENAI_API_KEY:
      AZURE_OPENAI_ENDPOINT:
      AZURE_TENANT_ID:
      AZURE_TOKEN_CREDENTIALS:
      CLOUD_ML_REGION:
      DEEPSEEK_API_KEY:
      DEEPSEEK_BASE_URL:
      GCE_METADATA_HOST:
      GEMINI_API_KEY:
      GEMINI_BASE_URL:
      GOOGLE_APPLICATION_CREDENTIALS:
      GOOGLE_CLOUD_PROJECT:
      GROQ_API_KEY:
      GROQ_BASE_URL:
      HTTPS_PROXY:
      HTTP_PROXY:
      IDENTITY_ENDPOINT:
      IDENTITY_HEADER:
      MISTRAL_API_KEY:
      MISTRAL_BASE_URL:
      NO_PROXY:
      OLLAMA_API_KEY:
      OLLAMA_HOST:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      OPENAI_CUSTOM_HEADERS:
      OPENAI_ORG_ID:
      OPENAI_PROJECT_ID:
      OPENROUTER_API_KEY:
      OPENROUTER_BASE_URL:
      XAI_API_KEY:
      XAI_BASE_URL:
      all_proxy:
      http_proxy:
      https_proxy:
      no_proxy:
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

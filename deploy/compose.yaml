# Two replicas on one database. Either serves any task.
#
#   export DATABASE_PASSWORD=$(openssl rand -hex 16) AGENT_KEY=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build
name: a2ad

x-environment: &environment
  A2AD_STORE: postgresql://a2ad@database/a2ad
  A2AD_API_KEYS: /etc/a2ad/keys.toml
  PGPASSWORD: ${DATABASE_PASSWORD:?choose a password for the database}

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  configs:
    - source: keys
      target: /etc/a2ad/keys.toml
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped
  # Longer than --grace, so that a drain is not cut short.
  stop_grace_period: 40s

services:
  first:
    <<: *replica
    environment: *environment
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]

  second:
    <<: *replica
    # The same ports inside as outside, so that its card is right.
    environment:
      <<: *environment
      A2AD_PORT: "8001"
      A2AD_GRPC_PORT: "50052"
    ports: ["127.0.0.1:8001:8001", "127.0.0.1:50052:50052"]

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: a2ad
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose a password for the database}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=a2ad]
      interval: 2s
      retries: 30
    restart: unless-stopped
    volumes: ["tasks:/var/lib/postgresql/data"]

configs:
  keys:
    content: |
      demo = "${AGENT_KEY:?choose an API key of 16 characters or more}"

volumes:
  tasks:

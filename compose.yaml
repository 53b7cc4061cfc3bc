# gpuplan with PostgreSQL and Redis. docs/installation.md says what to put in .env.
name: gpuplan

x-gpuplan: &gpuplan
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: .env
  environment:
    DATABASE_URL: postgresql://gpuplan@postgres/gpuplan
    PGPASSWORD: ${POSTGRES_PASSWORD:?Put it in .env}
    CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?Put it in .env}@redis/0
    GPUPLAN_URL: ${GPUPLAN_URL:-http://127.0.0.1:8000}
    GPUPLAN_METRICS_TOKEN: ${GPUPLAN_METRICS_TOKEN:-}
  volumes: ["data:/data"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-check: &check
  interval: 1m
  timeout: 30s
  start_period: 3m

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: gpuplan
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Put it in .env}
    shm_size: 256mb
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gpuplan]
      interval: 5s
      start_period: 1m

  redis:
    image: redis:7
    restart: unless-stopped
    # It keeps nothing: every request for work is a row in PostgreSQL.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?Put it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Put it in .env}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  migrate:
    <<: *gpuplan
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck: {disable: true}

  web:
    <<: *gpuplan
    command: [serve, --only, web, --host, 0.0.0.0, --web-processes, "${WEB_PROCESSES:-2}"]
    ports: ["${WEB_ADDRESS:-127.0.0.1:8000}:8000"]

  clock:
    <<: *gpuplan
    command: [serve, --only, clock]
    healthcheck: {<<: *check, test: [CMD, gpuplan, alive, clock]}

  solve:
    <<: *gpuplan
    command: [serve, --only, solve]
    healthcheck: {<<: *check, test: [CMD, gpuplan, alive, solve]}

  short:
    <<: *gpuplan
    command: [serve, --only, short]
    healthcheck: {<<: *check, test: [CMD, gpuplan, alive, short]}

  long:
    <<: *gpuplan
    command: [serve, --only, long]
    # A replay's niceness counts only inside this container. This lets planning and pages go first.
    cpu_shares: 256
    healthcheck: {<<: *check, test: [CMD, gpuplan, alive, long]}

  dispatch:
    <<: *gpuplan
    command: [serve, --only, dispatch]
    healthcheck: {<<: *check, test: [CMD, gpuplan, alive, dispatch]}

volumes:
  data:
  postgres:

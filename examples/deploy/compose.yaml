# Two nodes on one PostgreSQL. Put the variables that are named below in a .env beside this file.
name: chatspan

x-node: &node
  build:
    context: ../..
    dockerfile: examples/deploy/Dockerfile
  restart: unless-stopped
  init: true
  stop_grace_period: 20s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    db:
      condition: service_healthy
  environment:
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    ADMIN_TOKEN: ${ADMIN_TOKEN:?make one with openssl rand -hex 24}
    TELEGRAM_BOT_TOKEN: ${TELEGRAM_BOT_TOKEN:?copy it from BotFather}
    MODEL_NAME: ${MODEL_NAME:?name a model}
    MODEL_API_KEY: ${MODEL_API_KEY:?the key of the model server}
    MODEL_BASE_URL: ${MODEL_BASE_URL:-https://api.openai.com/v1}
    CHATSPAN_LOG_FORMAT: json
  volumes:
    - data:/data
    - ./chatspan.toml:/data/chatspan.toml:ro
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/readyz', timeout=3)"]
    interval: 15s
    start_period: 20s

services:
  node-a:
    <<: *node
    ports: ["127.0.0.1:8081:8081"]
  node-b:
    <<: *node
    ports: ["127.0.0.1:8082:8081"]
  db:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: chatspan
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - db:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which the server does not offer while it is still setting itself up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, chatspan]
      interval: 3s
      retries: 20

volumes:
  data:
  db:

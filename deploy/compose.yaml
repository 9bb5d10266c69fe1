# Two replicas behind nginx, sharing Redis for tasks and Mosquitto for MQTT. See docs/containers.md.
name: agents

services:
  agent:
    build: ..
    deploy:
      replicas: 2
    environment:
      AGENTSERVE_NO_TLS: "true"
      AGENTSERVE_PUBLIC_URL: http://localhost:8080/ai
      AGENTSERVE_PUBLIC_GRPC_URL: grpc://localhost:8081
      AGENTSERVE_PUBLIC_MQTT_URL: mqtt://localhost:1883
      AGENTSERVE_TRUSTED_PROXIES: 172.16.0.0/12,192.168.0.0/16
      AGENTSERVE_STORE: redis://redis:6379
      AGENTSERVE_MQTT: mqtt://mosquitto:1883
      AGENTSERVE_API_KEYS: /run/secrets/api-keys
      AGENTSERVE_LOG_FORMAT: json
    secrets: [api-keys]
    read_only: true
    tmpfs: [/tmp]
    # The server's grace of 25 s, and time for teardown.
    stop_grace_period: 35s
    restart: unless-stopped
    depends_on:
      redis:
        condition: service_healthy
      mosquitto:
        condition: service_started

  proxy:
    image: docker.io/library/nginx:1.27-alpine
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    restart: unless-stopped
    depends_on:
      agent:
        condition: service_healthy
        # nginx looks the replicas up only when it starts.
        restart: true

  redis:
    image: docker.io/library/redis:7-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["tasks:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  mosquitto:
    image: docker.io/library/eclipse-mosquitto:2
    ports: ["127.0.0.1:1883:1883"]
    volumes: ["./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro"]
    restart: unless-stopped

volumes:
  tasks:

secrets:
  api-keys:
    file: ./api-keys.json

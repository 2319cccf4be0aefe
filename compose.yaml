# The router in front of two vLLM engines, one GPU each. See docs/kubernetes.md.
name: kvrouter

x-engine: &engine
  image: vllm/vllm-openai:v0.32.0
  entrypoint: [vllm, serve]
  command:
    - ${MODEL:-Qwen/Qwen3-0.6B}
    - --port=8000
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - --enable-scale-out
    - --kv-events-config
    - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  environment: [HF_TOKEN]
  shm_size: 2gb
  volumes: ["models:/root/.cache/huggingface"]
  restart: unless-stopped
  networks:
    default:
      # Every engine answers to this name, and the router follows its addresses.
      aliases: [engines]

services:
  router:
    build: .
    command: [serve, --discover-dns, "engines:8000", --state-dir, /var/lib/kvrouter]
    environment:
      KVROUTER_ADMIN_KEY: ${KVROUTER_ADMIN_KEY:?choose a key for the dashboard}
      KVROUTER_API_KEY:
      HF_TOKEN:
    ports: ["127.0.0.1:8080:8080"]
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    volumes: ["tokenizers:/var/cache/kvrouter", "state:/var/lib/kvrouter"]
    mem_limit: 2g
    # Streams get 120 seconds to finish.
    stop_grace_period: 130s
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s
      timeout: 5s
      start_period: 40s

  engine-0:
    <<: *engine
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  engine-1:
    <<: *engine
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

volumes:
  models:
  state:
  tokenizers:

apiVersion: v2
name: kvrouter
description: A KV-cache-aware request router for vLLM and SGLang fleets
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [llm, vllm, sglang, kv-cache, router]

apiVersion: v2
name: kvrouter
description: A KV-cache-aware request router for vLLM and SGLang fleets
type: application
# The release is stated here alone, since a chart can read no other file. setup.py and the
# Makefile read this line, for the package and the image's tag.
version: &version "0.2.0"
appVersion: *version
kubeVersion: ">=1.25.0-0"
keywords: [llm, vllm, sglang, kv-cache, router]

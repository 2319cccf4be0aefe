"""KV pools that several workers share: vLLM-Ascend's AscendStore on Mooncake Store."""

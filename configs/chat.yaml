# Each row holds its own chat. With pan and scan, wide or tall images are also shown as crops.
input:
  path: examples/chats.jsonl
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false
pan_and_scan:
  enabled: true
generation:
  max_new_tokens: 64
output:
  path: out/chats

# Gemma 3 with pan and scan, one engine on each GPU of the cluster. Not yet run on a GPU.
# The model is gated: accept its terms on the hub, and set HF_TOKEN.
input:
  path: examples/photos
prompt:
  user: Describe this image in detail, and transcribe any text in it.
model:
  name: google/gemma-3-4b-it
pan_and_scan:
  enabled: true
resources:
  gpus_per_engine: 1
output:
  path: out/gemma3

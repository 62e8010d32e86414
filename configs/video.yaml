# One sentence for each clip in a folder.
input:
  path: examples/clips
prompt:
  user: Describe this video in one sentence.
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
video:
  num_frames: 4  # this model's default is one a second, up to 64
generation:
  max_new_tokens: 64
output:
  path: out/clips

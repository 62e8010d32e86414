# One sentence for each photo in a folder.
input:
  path: examples/photos
prompt:
  user: Describe this photo in one sentence.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false  # one tile per photo; the model's default is up to 17
generation:
  max_new_tokens: 64
output:
  path: out/captions

# COCO's validation captions, in the columns that lmms-eval reads.
input:
  path: data/coco/val-*.parquet
  id: question_id
prompt:
  user: |-
    Provide a one-sentence caption for the provided image.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
generation:
  max_new_tokens: 64
evaluation:
  reference: answer
  metrics: [cider, bleu]
output:
  path: out/coco-captions

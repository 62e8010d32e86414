# DocVQA's validation split, in the columns that lmms-eval reads.
input:
  path: data/docvqa/validation-*.parquet
  id: questionId
prompt:
  user: |-
    {{ question }}
    Answer the question using a single word or phrase.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
generation:
  max_new_tokens: 32
evaluation:
  reference: answers
  metrics: [anls]
output:
  path: out/docvqa

# TextVQA's validation split, in the columns that lmms-eval reads.
input:
  path: data/textvqa/validation-*.parquet
  id: question_id
prompt:
  user: |-
    {{ question }}
    Answer the question using a single word or phrase.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
generation:
  max_new_tokens: 16
evaluation:
  reference: answers
  metrics: [vqa_accuracy]
output:
  path: out/textvqa

# ChartQA's test split, in the columns that lmms-eval reads.
input:
  path: data/chartqa/test-*.parquet
prompt:
  user: |-
    {{ question }}
    Answer the question with a single word.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
generation:
  max_new_tokens: 16
evaluation:
  reference: answer
  metrics: [relaxed_accuracy]
  group_by: [type]
output:
  path: out/chartqa

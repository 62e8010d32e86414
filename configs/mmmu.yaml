# MMMU's validation split, in the columns that lmms-eval reads.
input:
  path: data/mmmu/**/validation-*.parquet
prompt:
  user: |-
    {{ question }}
    {% if question_type == "open" %}Answer the question using a single word or phrase.{% else %}{{ options | lettered }}
    Answer with the option's letter from the given choices directly.{% endif %}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
generation:
  max_new_tokens: 16
evaluation:
  reference: answer
  options: options
  metrics: [mmmu, multiple_choice]
  group_by: [question_type, subfield]
output:
  path: out/mmmu

# From the repository's root: distro-peer eval --tasks examples/zero_shot/python_words.yaml
task: python_words
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/zero_shot/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true

# Ranks each item's choices by log-likelihood. The items are model-written. Run it from the root of the clone.
task: quiz_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}

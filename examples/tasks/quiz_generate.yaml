# Completes each item greedily. The items are model-written. Run it from the root of the clone.
task: quiz_generate
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/quiz.jsonl
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: answer
generation_kwargs: {until: [".", ",", "\n"], max_gen_toks: 8, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: ["^ "]}

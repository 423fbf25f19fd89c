"""The program of `test_soak`: requests arrive at a vLLM engine whose cache is too small for them all."""

import json
import math
import random
import sys

import vllm

from tests.reliability.usage import usage


def requests(dice):
    """Many share a prefix. Each always has the same seed. vLLM warms up its kernel for logprobs only with 5."""
    prefixes = [dice.choices(range(200), k=dice.randint(16, 200)) for _ in range(6)]
    for seed in range(60):
        prompt = dice.choice(prefixes) + dice.choices(range(200), k=dice.randint(1, 60))
        filters = dice.choice([{"temperature": 0}, {"top_k": 20, "top_p": 0.95, "seed": seed}, {"seed": seed}])
        options = {"max_tokens": dice.randint(1, 120), "logprobs": 5, "detokenize": False, "ignore_eos": True}
        yield {"prompt_token_ids": prompt}, vllm.SamplingParams(**options, **filters)


class Soak:
    def __init__(self, arguments):
        self.llm, self.dice = vllm.LLM(**arguments, skip_tokenizer_init=True, disable_log_stats=False), random.Random(0)
        self.pool, self.first_answers = list(requests(self.dice)), {}
        self.counts = dict.fromkeys(("steps", "requests", "prefix hits", "wrong", "changed"), 0)

    def serve(self, steps):
        """The load rises and falls. At the end the engine is idle."""
        engine, stop = self.llm.llm_engine, self.counts["steps"] + steps
        while (step := self.counts["steps"]) < stop or engine.has_unfinished_requests():
            wanted = (1, 4, 24, 12)[step // 100 % 4] if step < stop else 0
            if engine.get_num_unfinished_requests() < wanted:
                kind = self.dice.randrange(len(self.pool))
                engine.add_request(f"{kind} {step}", *self.pool[kind])
            for request in engine.step():
                if request.finished:
                    self._check(request)
            self.counts["steps"] += 1
        return usage()

    def _check(self, request):
        kind, (answer,) = int(request.request_id.split()[0]), request.outputs
        summary = list(answer.token_ids), answer.cumulative_logprob
        is_right = len(answer.token_ids) == self.pool[kind][1].max_tokens and math.isfinite(answer.cumulative_logprob)
        self.counts["requests"] += 1
        self.counts["prefix hits"] += request.num_cached_tokens > 0
        self.counts["wrong"] += not is_right
        self.counts["changed"] += self.first_answers.setdefault(kind, summary) != summary


if __name__ == "__main__":
    job = json.load(sys.stdin)
    soak = Soak(job["arguments"])
    report = {"at start": usage(), "warm": soak.serve(job["rounds"] // 5), "at end": soak.serve(job["rounds"] * 4 // 5)}
    (preemptions,) = (each.value for each in soak.llm.get_metrics() if each.name == "vllm:num_preemptions")
    print("\nRESULTS", json.dumps(report | soak.counts | {"preemptions": preemptions}), flush=True)

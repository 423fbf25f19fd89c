"""A small server, with continuous batching, chunked prefill and paging. Its model is tables of q, K, V and logits."""

import random
from dataclasses import dataclass, field

import numpy
import torch

import surefoot as sf
from tests.attention import reference
from tests.sampling.reference import bounds
from tests.sampling.rows import KINDS, make_row
from tests.support import DEVICE, HALF, HAS_GPU, capture, floats, ints

SPEC = sf.AttentionSpec(q_heads=8, kv_heads=2, head_dim=128, dtype=HALF)
REQUESTS, TOKENS, CONTEXT, VOCAB = (32, 256, 4096, 32_000) if HAS_GPU else (4, 32, 128, 500)
WIDTH = CONTEXT // SPEC.page_size
WORDS = 4099  # a request's token at a position is word (its id + the position) % WORDS
MODES = [(0.0, 0, 1.0), (0.6, 20, 0.95), (1.0, 0, 0.9), (0.8, 500, 1.0), (1.0, 0, 1.0)]  # temperature, top-k, top-p


@dataclass
class Request:
    id: int
    prompt: int
    total: int
    done: int = 0
    pages: list = field(default_factory=list)


class Server:
    def __init__(self):
        self.dice, self.steps, self.finished = random.Random(0), 0, 0
        self.running, self.free = [], list(range(REQUESTS * WIDTH))
        self.q, self.k, self.v = (torch.randn(WORDS, n, 128, device=DEVICE).to(HALF) for n in (8, 2, 2))
        self.cache = sf.KVCache(*self.k.new_full((2, len(self.free), SPEC.page_size, 2, 128), torch.nan))
        self.attention = sf.PagedAttention(SPEC, sf.Limits(max_requests=REQUESTS, max_tokens=TOKENS), device=DEVICE)
        self.out = self.q.new_empty(TOKENS, 8, 128)

        modes, rows = MODES * len(KINDS), [make_row(kind, VOCAB) for kind in KINDS for _ in MODES]
        self.logits, self.modes = torch.stack(rows), floats(modes)
        self.allowed = torch.tensor(
            numpy.stack(
                [bounds(row, temperature=t, top_k=k, top_p=p)[1] for row, (t, k, p) in zip(rows, modes, strict=True)]
            ),
            device=DEVICE,
        )
        self.sampler, self.wrong_tokens = sf.Sampler(VOCAB, REQUESTS, device=DEVICE), ints(0, torch.int64)

        sizes = {
            "words": TOKENS,
            "slots": TOKENS,
            "edges": REQUESTS + 1,
            "lengths": REQUESTS,
            "table": REQUESTS * WIDTH,
        }
        self.staged = torch.zeros(sum(sizes.values()), dtype=torch.int32)
        self.inputs = self.staged.to(DEVICE)
        self.host = dict(zip(sizes, (part.numpy() for part in self.staged.split([*sizes.values()])), strict=True))
        self.words, self.slots, edges, self.lengths, table = self.inputs.split([*sizes.values()])
        batch = edges, self.lengths, table.view(REQUESTS, WIDTH)
        self.batches = {REQUESTS: sf.Batch(*batch, max_query_len=1), TOKENS: sf.Batch(*batch)}
        for size in self.batches:
            self.forward(size)
        self.graphs = {size: capture(lambda size=size: self.forward(size)) for size in self.batches if HAS_GPU}

    def forward(self, size):
        words, rows = self.words[:size], self.lengths % len(self.logits)
        self.cache.append(self.k[words], self.v[words], self.slots[:size])
        self.attention.plan(self.batches[size])
        self.attention(self.q[words], self.cache, out=self.out[:size])
        temperature, top_k, top_p = self.modes[rows].T
        tokens = self.sampler(self.logits[rows], temperature=temperature, top_k=top_k, top_p=top_p)
        self.wrong_tokens += ((tokens < 0) | ~self.allowed[rows, tokens]).sum()

    def step(self):
        """Returns each request's id, new tokens and keys. One step in eight runs outside the graphs."""
        self.admit_and_release()
        work, used = self.schedule()
        self.inputs.copy_(self.staged)
        size, self.steps = REQUESTS if used <= REQUESTS else TOKENS, self.steps + 1
        if self.graphs and self.steps % 8:
            self.graphs[size].replay()
        else:
            self.forward(size)
        return work

    def admit_and_release(self):
        dice = self.dice
        for request in [each for each in self.running if each.done == each.total]:
            self.release(request)
        if len(self.running) < REQUESTS and dice.random() < (0.02, 0.1, 0.6)[self.steps // 500 % 3 - 1]:  # load varies
            prompt = int((CONTEXT * 3 // 4) ** dice.random())
            self.running.append(Request(dice.randrange(WORDS), prompt, prompt + int((CONTEXT // 4) ** dice.random())))

    def release(self, request):
        self.running.remove(request)
        self.free += request.pages
        self.finished += 1

    def schedule(self):
        host, work, used, page_size = self.host, [], 0, SPEC.page_size
        host["slots"][:], host["lengths"][:] = -1, 0
        for row, request in enumerate(self.running):
            new = min(max(1, request.prompt - request.done), TOKENS - used - (len(self.running) - row - 1))
            while len(request.pages) * page_size < request.done + new:
                request.pages.append(self.free.pop(self.dice.randrange(-min(64, len(self.free)), 0)))
            host["table"][row * WIDTH :][: len(request.pages)] = request.pages
            for position in range(request.done, request.done + new):
                host["words"][used] = (request.id + position) % WORDS
                host["slots"][used] = request.pages[position // page_size] * page_size + position % page_size
                used += 1
            request.done += new
            host["edges"][row + 1], host["lengths"][row] = used, request.done
            work.append((request.id, new, request.done))
        host["edges"][len(work) + 1 :] = used
        return work, used

    def check(self, work, out):
        """From the tables, not from the cache."""
        first = 0
        for request, new, keys in work:
            words = (request + torch.arange(keys, device=DEVICE)) % WORDS
            expected, _ = reference.attention(self.q[words[keys - new :]], self.k[words], self.v[words])
            reference.assert_close(out[first : first + new], expected)
            first += new

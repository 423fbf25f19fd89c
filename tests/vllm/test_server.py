"""`vllm serve` on loopback, with the OpenAI client."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.vllm import engine
from tests.vllm.test_generation import SMOLLM

openai = pytest.importorskip("openai")
pytest.importorskip("prometheus_fastapi_instrumentator", reason="only the server needs it")


def flags(backend):
    for name, value in (engine.ARGUMENTS | {"attention_backend": backend}).items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


@pytest.fixture
def client(tmp_path, attention_backend):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", SMOLLM, *flags(attention_backend)]
    with (tmp_path / "log").open("w") as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen([*command, *address], env=engine.environment(), stdout=log, stderr=log)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        deadline = time.monotonic() + 600
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(1)
        else:
            pytest.fail((tmp_path / "log").read_text()[-6000:])
        yield client
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.hub
@pytest.mark.parametrize("attention_backend", ["CUSTOM", "SUREFOOT"])
def test_it_streams_an_answer_and_a_seeded_request_repeats_itself(client, tmp_path, attention_backend):
    def ask(question, **options):
        messages = [{"role": "user", "content": question}]
        chunks = client.chat.completions.create(model=SMOLLM, messages=messages, stream=True, max_tokens=10, **options)
        return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]

    answer = ask("What is the capital of France?", temperature=0)
    assert len(answer) > 1
    assert "Paris" in "".join(answer)
    first, again, other = ("".join(ask("Tell me a story.", temperature=1.5, top_p=0.95, seed=s)) for s in (1, 1, 2))
    assert first == again != other
    log = (tmp_path / "log").read_text()
    assert "Surefoot: attention" in log
    assert ("Surefoot serves" in log) == (attention_backend == "SUREFOOT")

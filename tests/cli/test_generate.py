"""`surefoot generate`, and the prompts file."""

import re

import pytest
import torch
import transformers

import surefoot as sf
from surefoot.cli import prompts
from surefoot.integrations.transformers import layers
from surefoot.integrations.transformers.stepping import Stepper
from tests.cli.reports import read_report
from tests.integrations.models import greedy, miniature_pair, save_with_tokenizer
from tests.support import HAS_GPU

PYTHIA = ("--model", "EleutherAI/pythia-14m", "--dtype", "fp32", "--max-new-tokens", 6)


@pytest.mark.hub
def test_the_default_model_answers_through_its_chat_template(surefoot):
    question = ("generate", "What is the capital of France?", "--max-new-tokens", 20)
    status, out, err = surefoot(*question)
    assert (status, out) == (0, "The capital of France is Paris.\n")
    assert re.search(r"\[attention: \w+, sampler: \w+.*; 8 tokens at [\d.]+ tokens/s on .*\]\n$", err)
    assert surefoot(*question, "--raw")[1] != out


@pytest.mark.hub
def test_a_batch_gives_each_prompt_what_it_streams_alone(surefoot, tmp_path):
    (tmp_path / "prompts.txt").write_text("Once upon a time there was\n\n世界\n", encoding="utf-8")
    sampling = ("--temperature", 0.9, "--top-p", 0.9, "--seed", 4)
    status, out, _ = surefoot("generate", "Hello", "--prompts", tmp_path / "prompts.txt", "--json", *PYTHIA, *sampling)
    lines = [read_report("generate", line) for line in out.splitlines()]
    assert status == 0
    assert [line["prompt"] for line in lines] == ["Hello", "Once upon a time there was", "世界"]
    for line in lines:
        assert len(line["token_ids"]) == 6
        assert surefoot("generate", line["prompt"], *PYTHIA, *sampling)[1] == line["text"] + "\n"


@pytest.mark.hub
def test_prompts_are_printed_as_text(surefoot):
    _, out, _ = surefoot("generate", "\x1b[2J[bold]a[/bold]", "b", *PYTHIA)
    assert "> \\x1b[2J[bold]a[/bold]\n" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no prompt"),
        (("",), "Prompt 1 is empty"),
        (("a", "--dtype", "int4"), "--dtype is 'int4'"),
        (("--prompts", "/no/such/file"), "cannot be read"),
        (("a", "--model", "/no/such/folder"), "'/no/such/folder' cannot be loaded"),
    ],
)
def test_an_error_is_its_message_alone(surefoot, arguments, message):
    status, out, err = surefoot("generate", *arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="in 5.27 GPT-J loads, and is served")
def test_a_model_with_attention_of_its_own_is_refused(surefoot, tmp_path):
    config = transformers.GPTJConfig(vocab_size=10, n_embd=16, n_layer=1, n_head=2, rotary_dim=4)
    transformers.GPTJForCausalLM(config).save_pretrained(tmp_path)
    status, _, err = surefoot("generate", "a", "--model", tmp_path / "config.json")
    assert status == 1
    assert "does not use Transformers' attention interface" in err


@pytest.mark.hub
def test_a_model_that_goes_around_the_attention_interface_is_refused(surefoot, tmp_path):
    transformers.AutoTokenizer.from_pretrained(PYTHIA[1]).save_pretrained(tmp_path)
    config = transformers.RwkvConfig(vocab_size=50304, hidden_size=16, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    status, _, err = surefoot("generate", "a", "--model", tmp_path / "config.json")
    assert status == 1
    assert "does not use Transformers' attention interface" in err


def test_a_byte_order_mark_that_transformers_cannot_read_is_named(surefoot, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding="utf-8-sig")
    status, _, err = surefoot("generate", "a", "--model", tmp_path)
    assert (status, "config.json starts with a byte-order mark" in err) == (1, True)


def test_a_bad_setting_stops_the_command(surefoot, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CHECK", "perhaps")
    status, _, err = surefoot("generate", "a")
    assert status == 1
    assert err.startswith("SUREFOOT_CHECK is 'perhaps'")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_read_alike(tmp_path, encoding, newline):
    (tmp_path / "file").write_bytes(newline.join(["", "café ", " ", "one\u2028prompt"]).encode(encoding))
    found = prompts.gather_prompts([], tmp_path / "file")
    assert [(prompt.number, prompt.text) for prompt in found] == [(2, "café"), (4, "one\u2028prompt")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\r\ncafé".encode("cp1252"), "line 2 .* not UTF-8"),
        (b"\xef\xbb\xbfone\n\xe9", "line 2 .* not UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2 .* not UTF-16"),
        (b"one\n\ntwo\0", "line 3 .* NUL"),
        (b" \n\n", "no prompts"),
        (b"a" * (prompts.MAX_BYTES + 1), "larger than 16 MiB"),
        (b"a\n\n" + b"a" * (prompts.MAX_CHARACTERS + 1), "Line 3 of .*file has 1,048,577 characters"),
    ],
    ids=["cp1252", "cp1252 after a mark", "cut short", "binary", "blank", "huge", "long"],
)
def test_a_file_that_cannot_be_read_right_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(sf.InputError, match=message):
        prompts.gather_prompts([], tmp_path / "file")


@pytest.mark.parametrize("path", ["./no-folder", "/no/folder/config.json"])
def test_a_mistyped_path_is_not_taken_for_a_model_id(surefoot, path):
    status, _, err = surefoot("generate", "Hello", "--model", path)
    assert status != 0
    assert "no such file or folder" in err


def save_pythia(folder, auto=transformers.AutoModelForCausalLM, **generation):
    model = auto.from_pretrained(PYTHIA[1])
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(PYTHIA[1]).save_pretrained(folder)
    return "--model", folder, *PYTHIA[2:]


@pytest.mark.hub
def test_a_checkpoint_with_missing_weights_is_refused(surefoot, tmp_path):
    status, out, err = surefoot("generate", "Hello", *save_pythia(tmp_path, transformers.AutoModel))
    assert status != 0
    assert not out
    assert "lack 1 of a language model's weights" in err


@pytest.mark.hub
def test_a_chat_template_that_fails_is_an_error(surefoot, tmp_path):
    options = save_pythia(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('no \x1b[2J') }}")
    status, _, err = surefoot("generate", "Hello", *options)
    assert status == 1
    assert err.endswith("chat template failed (TemplateError: no \\x1b[2J). --raw skips it.\n")


@pytest.mark.hub
def test_a_model_s_stop_strings_end_the_answer(surefoot, tmp_path):
    whole = surefoot("generate", "Once upon a time", *PYTHIA)[1]
    word = whole.split()[1]
    status, out, _ = surefoot("generate", "Once upon a time", *save_pythia(tmp_path, stop_strings=[word]))
    assert (status, out) == (0, whole[: whole.index(word)] + word + "\n")
    assert out != whole


def save_miniature(folder, family="llama", **overrides):
    """Returns the stock model and the command's options."""
    stock, _ = miniature_pair(family, **overrides)
    save_with_tokenizer(stock, folder)
    return stock, ("--model", folder, "--dtype", "fp32", "--max-new-tokens", 5)


def text_of(token_ids):
    return " ".join(map(str, token_ids))


def answers_in(out):
    lines = [read_report("generate", line) for line in out.splitlines()]
    return [(line["prompt"], line["token_ids"]) for line in lines]


def watch_prefills(monkeypatch, most_tokens=None):
    """Lists the shape of each. One of more than ``most_tokens`` asks the device's allocator for a petabyte."""
    shapes, prefill = [], Stepper.prefill

    def watched(self, tokens):
        shapes.append(tuple(tokens.shape))
        if most_tokens and tokens.numel() > most_tokens:
            tokens.new_empty(1 << 50, dtype=torch.uint8)
        return prefill(self, tokens)

    monkeypatch.setattr(Stepper, "prefill", watched)
    return shapes


def test_only_the_prompt_that_nearly_fills_the_context_is_limited_and_it_is_named(surefoot, tmp_path):
    stock, options = save_miniature(tmp_path, "gpt2", max_position_embeddings=20)
    short, long = [4, 5], list(range(3, 21))
    status, out, err = surefoot("generate", text_of(short), text_of(long), "--json", *options)
    assert status == 0
    assert [ids for _, ids in answers_in(out)] == greedy(stock, [short], 5) + greedy(stock, [long], 2)
    assert re.findall("warning: (.*) leaves room for only 2 new tokens", err) == ["Prompt 2"]


def test_one_long_prompt_does_not_pad_the_short_ones(surefoot, tmp_path, monkeypatch):
    _, options = save_miniature(tmp_path, max_position_embeddings=4096)
    texts = [text_of([3 + number, 9]) for number in range(63)]
    texts.insert(20, text_of([7] * 3000))
    shapes = watch_prefills(monkeypatch)
    status, out, _ = surefoot("generate", *texts, "--json", *options)
    assert (status, shapes) == (0, [(63, 2), (1, 3000)])
    assert [prompt for prompt, _ in answers_in(out)] == texts


def test_running_out_of_memory_costs_only_the_prompt_that_does_not_fit_alone(surefoot, tmp_path, monkeypatch):
    stock, options = save_miniature(tmp_path)
    fitting = [[3, 4, 5], [6], [7, 8, 9, 10], [11, 12]]
    watch_prefills(monkeypatch, most_tokens=8)
    status, out, err = surefoot("generate", "3 4 5", "9 " * 30, *map(text_of, fitting[1:]), "--json", *options)
    assert status == 1
    assert answers_in(out) == list(zip(map(text_of, fitting), greedy(stock, fitting, 5), strict=True))
    assert "Prompt 2 has no answer. Memory ran out, although its 30 tokens ran alone." in err


def test_a_model_that_does_not_fit_the_device_is_an_error(surefoot, tmp_path, monkeypatch):
    _, options = save_miniature(tmp_path)
    monkeypatch.setattr(
        transformers.PreTrainedModel, "to", lambda _, device: torch.empty(1 << 50, dtype=torch.uint8, device=device)
    )
    status, out, err = surefoot("generate", "3", *options)
    assert (status, out) == (1, "")
    assert "Memory ran out while loading" in err


def test_logits_with_nothing_to_draw_are_an_error_that_names_the_prompt(surefoot, tmp_path):
    stock, options = save_miniature(tmp_path)
    stock.lm_head.weight.data.fill_(torch.nan)
    stock.save_pretrained(tmp_path)
    status, out, err = surefoot("generate", "3", *options)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("Prompt 1 has no answer. The model's logits are all NaN")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("7 " * 19 + "7", " has 20 tokens, and the model's context is 20"),
        ("3 200", " has token 200"),
        ("silence", " gives no tokens"),
        ("fail", ": the model's chat template failed"),
    ],
    ids=["long", "unknown token", "no tokens", "template"],
)
def test_a_bad_prompt_is_refused_by_its_line_or_number_before_any_answer(surefoot, tmp_path, text, reason):
    _, options = save_miniature(tmp_path, max_position_embeddings=20)
    (tmp_path / "chat_template.jinja").write_text(
        "{% set text = messages[0].content %}"
        "{{ raise_exception('no') if text == 'fail' else text | replace('silence', '') }}"
    )
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(["3", "", *["4"] * 97, text, *["5"] * 30]))
    for arguments, name in {("6", "--prompts", path): f"Line 100 of {path}", (*["6"] * 70, text): "Prompt 71"}.items():
        status, out, err = surefoot("generate", *arguments, *options)
        assert (status, out) == (1, "")
        assert err.splitlines()[-1].startswith(name + reason)


def test_batch_invariance_is_an_option_and_the_closing_line_tells(surefoot, tmp_path):
    stock, options = save_miniature(tmp_path)
    for flags in (["--batch-invariant"], []):
        status, out, err = surefoot("generate", "3 4", *options, *flags)
        assert (status, out) == (0, text_of(*greedy(stock, [[3, 4]], 5)) + "\n")
        assert ("(batch-invariant)" in err) == bool(flags)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_the_closing_line_names_the_layers_of_a_16_bit_model_on_a_gpu(surefoot, tmp_path, dtype):
    save_miniature(tmp_path)
    status, _, err = surefoot("generate", "3 4", "--model", tmp_path, "--dtype", dtype, "--max-new-tokens", 5)
    kinds = ["linear", "norm", "activation"] if HAS_GPU and dtype == "fp16" else []
    assert (status, re.findall(r"(\w+): \w+", err.splitlines()[-1])) == (0, ["attention", "sampler", *kinds])


def test_the_closing_line_names_each_kind_s_backend(surefoot, tmp_path, monkeypatch):
    _, options = save_miniature(tmp_path)
    monkeypatch.setattr(layers, "layer_backends", lambda model: {"linear": "hopper", "norm": "triton"})
    assert re.search(r"sampler: \w+, linear: hopper, norm: triton[,;]", surefoot("generate", "3 4", *options)[2])

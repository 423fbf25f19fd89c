"""`surefoot generate`, and the prompts file."""

import re

import pytest
import transformers

import surefoot as sf
from surefoot.cli import prompts
from tests.cli.reports import read_report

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
    assert prompts.gather_prompts([], tmp_path / "file") == ["café", "one\u2028prompt"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\r\ncafé".encode("cp1252"), "line 2 .* not UTF-8"),
        (b"\xef\xbb\xbfone\n\xe9", "line 2 .* not UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2 .* not UTF-16"),
        (b"one\0two\0", "NUL"),
        (b" \n\n", "no prompts"),
        (b"a" * (prompts.MAX_BYTES + 1), "larger than 16 MiB"),
        (b"a\n" + b"a" * (prompts.MAX_CHARACTERS + 1), "Prompt 2 has 1,048,577 characters"),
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

"""The installed command, as a user meets it: streams, exit statuses and messages."""

import json

import pytest

import fucina
from fucina.cli.output import printable
from fucina.device.cuda import nvidia_gpu_present
from fucina.llm.bench.shapes import SHAPES, Shape
from tests.llm.ggufs import rewrite

SHORT = ("--max-tokens", 12, "--device", "cpu")


def expected(artifact, prompt, **options):
    with fucina.load(artifact, "cpu") as model:
        return model.generate(prompt, max_tokens=12, **options)


def test_run_prints_the_reply_alone_on_stdout(command, artifact):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    status, out, err = command("run", artifact, "Hello", "--system", "Be brief.", *SHORT)
    assert (status, out) == (0, expected(artifact, chat).text + "\n")
    assert "context: 256 tokens" in err
    assert "tokens/s" in err


def test_run_passes_on_every_sampling_flag(command, artifact):
    options = {
        "temperature": 1.3,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.2,
        "presence_penalty": -1.0,
        "frequency_penalty": 0.3,
        "seed": 5,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    _, out, _ = command("run", artifact, "Hello", "--raw", "--json", *flags, *SHORT)
    assert json.loads(out)["token_ids"] == expected(artifact, "Hello", **options).token_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_prompt_reads_the_same_however_it_was_saved(command, artifact, encoding):
    saved = "Café\r\n猫".encode(encoding)
    _, out, _ = command("run", artifact, "-", "--raw", "--json", *SHORT, stdin=saved)
    assert json.loads(out)["token_ids"] == expected(artifact, "Café\n猫").token_ids


def test_a_model_without_a_template_continues_the_text_and_says_so(command, artifact, tmp_path):
    base = rewrite(artifact, tmp_path / "base.gguf", {"tokenizer.chat_template": None})
    _, out, err = command("run", base, "Hello", *SHORT)
    assert out == expected(artifact, "Hello").text + "\n"
    assert "no chat template" in err


def test_a_full_context_is_reported(command, artifact):
    assert (
        "context of 8 tokens is full"
        in command("run", artifact, "Hello", "--raw", "--context", 8, *SHORT)[2]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "missing.gguf", "Hi"), "missing.gguf"),
        (("run", "MODEL", "Hello " * 300), "the context holds 256"),
        (("run", "MODEL", "Hi", "--temperature", -1), "temperature must be"),
        (("run", "MODEL", "Hi", "--kv", "f8"), "kv must be"),
        (("run", "MODEL", "Hi", "--raw", "--system", "x"), "--system needs a chat template"),
        (("run", "MODEL", "-"), "Save it as UTF-8"),
        (("run", "MODEL", "Hi", "--quant", "F16"), "runs as it is"),
        (("bench",), "either a model or --shape"),
        (("bench", "--shape", "9b"), "no shape named '9b'"),
        (("bench", "--shape", "8b", "--quant", "Q9_K"), "not 'Q9_K'"),
    ],
)
def test_a_users_error_is_one_message(command, artifact, arguments, message):
    arguments = [artifact if word == "MODEL" else word for word in arguments]
    error, out, _ = command(*arguments, "--device", "cpu", stdin=b"caf\xe9 noir")
    assert error.startswith("Error: ")
    assert message in error
    assert out == ""


@pytest.mark.skipif(nvidia_gpu_present(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error_and_devices_explains_it(command, artifact):
    error, _, _ = command("run", artifact, "Hi", "--device", "cuda")
    cpu, cuda, _ = json.loads(command("devices", "--json", "--threads", 1)[1])["devices"]
    assert error == f"Error: {cuda['reason']}"
    assert (cpu["usable"], cuda["usable"]) == (True, False)
    assert cpu["name"].endswith("1 thread")
    assert cuda["reason"] in command("devices")[1]


def test_bench_says_whether_the_weights_are_real(command, artifact, monkeypatch):
    monkeypatch.setitem(SHAPES, "small", Shape("Small", 2, 64, (4, 2, 16), 160, 384))
    sizes = ("--prompt", 70, "--decode", 3, "--depth", 40, "--repeats", 2, "--device", "cpu")
    record = json.loads(command("bench", artifact, *sizes, "--batch", 3, "--json")[1])
    subject, real = record["subject"], record["results"]
    assert (record["kind"], record["version"]) == ("bench", 1)
    assert (subject["weights"], subject["settings"]) == ("real", {"quant": "Q8_0"})
    assert [len(speed["repeats"]) for speed in real["speeds"].values()] == [2, 2]
    matrices = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 160 * 64) + 384 * 64
    assert real["bytes_per_step"] == matrices * 34 / 32 + 3 * 41.5 * (2 * 2 * 32 * 2)
    _, out, _ = command("bench", "--shape", "small", *sizes, "--profile")
    assert "The shape of Small, quant Q8_0, random weights" in out
    assert "% of the measured" in out
    assert "attend" in out


def test_control_characters_cannot_reach_a_terminal():
    assert printable("a\x1b[2J\r\x9bé\t猫\n") == "a\\x1b[2J\\r\\x9bé\t猫\n"

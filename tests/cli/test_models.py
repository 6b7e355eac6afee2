import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fucina.llm.sources import registry

pytestmark = pytest.mark.usefixtures("home")
RUN = ("Hi", "--max-tokens", 3, "--device", "cpu", "--threads", 1)


def test_a_name_runs_its_model_from_any_folder(command, artifact, tmp_path, monkeypatch):
    monkeypatch.chdir(artifact.parent)
    assert command("models", "add", "file", artifact.name)[0] == 0
    assert command("models", "add", "小", ".", "--quant", "q4_0")[0] == 0
    monkeypatch.chdir(tmp_path)
    assert command("run", "file", *RUN)[:2] == command("run", artifact, *RUN)[:2]
    assert "Model: Q4_0" in command("run", "小", *RUN)[2]
    assert "Model: F16" in command("run", "小", *RUN, "--quant", "F16")[2]
    for flags in (["--dry-run"], ["-o", "out.gguf"]):
        assert json.loads(command("compile", "小", "--json", *flags)[1])["quant"] == "Q4_0"
    listed = json.loads(command("models", "list", "--json")[1])
    assert [(m["name"], m["source"], m["quant"]) for m in listed] == [
        ("file", str(artifact), None),
        ("小", str(artifact.parent), "Q4_0"),
    ]
    shown = json.loads(command("models", "show", "小", "--json")[1])
    assert (shown["architecture"], len(shown["files"])) == ("llama", 4)
    assert shown["cached_bytes"] == listed[1]["cached_bytes"] > 0
    assert "llama" in command("models", "show", "file")[1]


def test_pruning_spares_what_is_registered_and_the_users_files(command, artifact, home):
    def held():
        disk = json.loads(command("models", "disk", "--json")[1])
        return disk["artifacts"]["bytes"], disk["deployments"]["bytes"]

    command("models", "add", "kept", artifact.parent)
    command("run", "kept", *RUN)
    kept = held()
    command("run", artifact, *RUN)
    assert "Would free" in command("models", "prune", "--dry-run")[1]
    assert held()[1] > kept[1] > 0
    command("models", "prune")
    assert held() == kept
    command("models", "remove", "kept")
    assert json.loads(command("models", "prune", "--json")[1])["bytes"] == sum(kept)
    assert (held(), artifact.exists()) == ((0, 0), True)
    assert "kernels" in command("models", "prune", "--all", "--dry-run")[1]


def test_mistakes_get_one_message_and_change_nothing(command, artifact, tmp_path):
    gone = shutil.copy(artifact, tmp_path)
    command("models", "add", "a", gone)
    for arguments, message in (
        (("add", "a", artifact), "Add --overwrite"),
        (("add", "b/c", artifact), "cannot name a model"),
        (("add", "b.gguf", artifact), "cannot name a model"),
        (("add", "b", tmp_path / "none.gguf"), "There is no file"),
        (("add", "b", artifact, "--quant", "F16"), "runs as it is"),
        (("add", "b", artifact.parent, "--quant", "Q9"), "Q9"),
        (("show", "b"), "The names are a."),
        (("remove", "b"), "No model is registered as 'b'"),
    ):
        assert message in command("models", *arguments)[0]
    assert list(registry.entries()) == ["a"]
    (tmp_path / artifact.name).unlink()
    assert f"a is registered as {gone}. There is no file" in command("run", "a", *RUN)[0]
    assert "There is no file" in command("models", "show", "a")[1]


def test_a_registry_of_version_1_opens_and_a_damaged_one_is_kept(command, artifact, home):
    path = home / "models.json"
    stored = {"version": 1, "models": {"é": {"source": str(artifact), "quant": None}}}
    path.write_text(json.dumps(stored, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert registry.entries() == {"é": registry.Entry(str(artifact))}
    for text, message in (
        ('{"version": 2}', "Upgrade fucina"),
        ('{"version": 1, "mod', "not valid JSON"),
        ('{"version": 1, "models": {"a": 5}}', "'a' in"),
    ):
        path.write_text(text)
        assert message in command("models", "add", "b", artifact)[0]
        assert path.read_text() == text
    assert command("run", artifact, *RUN)[0] == 0


def test_names_registered_at_once_are_all_kept():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: registry.register(f"m{n}", registry.Entry("a/b")), range(12)))
    assert len(registry.entries()) == 12

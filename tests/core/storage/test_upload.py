"""`--push_to_hub`, through the real client and against a stand-in for the Hub on this machine."""

import base64
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import transformers

import gaudi_core
from gaudi_core.__main__ import main as core_main
from tests import text_models
from tests.support import snapshot

TOKEN = "a-token-that-may-write"
PUSH = ["--do_train", "--do_eval", "--max_steps=2", "--push_to_hub", f"--hub_token={TOKEN}"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        self.answer(200 if name in self.server.private else 404, {"id": name, "private": self.server.private.get(name)})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or hub.refuses in self.path:
            self.answer(403, {"error": "You may not write here"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            hub.private.setdefault(name, bool(asked.get("private") or asked.get("visibility") == "private"))
            self.answer(200, {"url": f"{hub.address}/{name}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer(200, {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]})
        elif "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.commits.append((name, {each["path"]: base64.b64decode(each["content"]) for each in files}))
            self.answer(200, {"commitUrl": f"{hub.address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer(200 if self.path == "/api/validate-yaml" else 404, {})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.private, server.commits, server.refuses = {}, [], "nothing"
        settings = {"ENDPOINT": server.address, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("recipe", ["classify", "asr", "classify_images", "lora"])
def test_the_model_goes_up_in_one_commit_without_data_or_token(request, recipe, hub, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "private.json").write_text("[]")
    output = request.getfixturevalue(recipe)(*PUSH, "--hub_model_id=team/tuned", "--overwrite_output_dir")
    ((name, files),) = hub.commits
    written = {path.name: path.read_bytes() for path in output.path.glob("*.*") if path.suffix != ".csv"}
    del written["private.json"], written["eval_data.json"]
    if recipe == "classify_images":
        del written["eval_thumbnails.json"]
    assert (name, hub.private, files) == ("team/tuned", {"team/tuned": False}, written)
    assert not any(TOKEN.encode() in content for content in files.values())


def test_a_users_readme_stays_behind_and_the_card_goes_up_in_its_place(classify_images, hub, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("mine")
    output = classify_images(*PUSH, "--overwrite_output_dir")
    assert hub.commits[0][1]["README.md"] == (output.path / "model_card.md").read_bytes()


def test_a_failed_upload_loses_nothing_and_its_command_tries_again(classify, hub, capsys):
    hub.refuses = "/commit/"
    output = classify(*PUSH, "--hub_private_repo", code=2)
    message, saved = capsys.readouterr().err, snapshot(output.path)
    assert "The upload to me/out failed: You may not write here." in message
    assert "eval_accuracy" in output.results

    hub.refuses = "nothing"
    assert core_main([*shlex.split(message.rpartition("gaudi-core ")[2]), f"--hub_token={TOKEN}"]) == 0
    assert hub.commits[0][1]["model.safetensors"] == saved[output.path / "model.safetensors"]
    assert (snapshot(output.path), hub.private) == (saved, {"me/out": True})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hub_token=only-for-reading", "You may not write here"),
        ("--hub_model_id=a/b/c", "Cannot open a/b/c"),
        ("--hub_private_repo --hub_model_id=public", "exists and is public"),
        ("--no_do_train", "needs a model in --output_dir"),
    ],
)
def test_a_mistake_shows_before_training(classify, hub, capsys, flags, cause):
    hub.private["me/public"] = False
    assert not classify(*PUSH, *flags.split(), code=2).path.exists()
    assert cause in capsys.readouterr().err


def test_a_folder_without_a_model_is_not_pushed(hub, tmp_path, capsys):
    assert core_main(["push", f"--output_dir={tmp_path}"]) == 2
    assert "holds no model" in capsys.readouterr().err


def test_the_trainer_uploads_what_stock_transformers_loads(hub, tmp_path):
    args = gaudi_core.GaudiTrainingArguments(tmp_path / "out", device="cpu", push_to_hub=True, hub_token=TOKEN)
    trainer = gaudi_core.GaudiTrainer(args=args, **text_models.job("bert"))
    trainer.save_model()
    assert trainer.push_to_hub("Again").startswith(f"{hub.address}/me/out/commit/")
    assert len(hub.commits) == 2
    for name, content in hub.commits[1][1].items():
        (tmp_path / name).write_bytes(content)
    assert transformers.pipeline("text-classification", str(tmp_path))("a b")[0]["label"].startswith("LABEL_")

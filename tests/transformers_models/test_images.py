"""Tiny models of images through compiled modules, against transformers with their own processors."""

import base64
import functools
import io
import json
import shutil
import struct
import subprocess
import sys
import zlib

import openai
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import sharding
from sharding.runtime.inputs import images
from tests.server.clients import serving
from tests.support.bundles import export, exported, scratch_folder
from tests.support.cli import shardc
from tests.support.running import assert_close
from tests.support.several_parts import noise_image, write_seer
from tests.support.sweeps import swept

FILES = [noise_image(50, 30), noise_image(17, 41, "JPEG")]
# With 3 layers in a tower, the cuts fall inside it, after it and inside the decoder.
CUTS = {"llava": 1, "gemma3": 3, "mistral3": 4, "qwen3_vl": 2, "qwen3_5": 4}
NEWER_CUTS = {"gemma4": 2, "llama4": 1, "kimi_k25": 3, "glm4v": 2, "glm5_next": 4, "qwen4_moe": 3}
CUTS |= NEWER_CUTS


@functools.cache
def seer(model_type, ranks):
    folder, cut = scratch_folder(), CUTS[model_type]
    model, processor = write_seer(folder / "model", model_type)
    # Llava's projector does not read the tower's last layer.
    last = model.config.text_config.num_hidden_layers + (1 if model_type == "llava" else 2)
    stages = [
        {"layers": f"0-{cut - 1}", "devices": [0, 2][:ranks]},
        {"layers": f"{cut}-{last}", "devices": [1, 3][:ranks]},
    ]
    return export(folder, "model", inputs=["text", "image"], stages=stages), model, processor


def processed(processor, parts):
    opened = [
        {"type": "image", "image": Image.open(io.BytesIO(it))}
        if isinstance(it, bytes)
        else {"type": "text", "text": it}
        for it in parts
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template([{"role": "user", "content": opened}], **options)


def as_message(parts):
    def part(it):
        if isinstance(it, str):
            return {"type": "text", "text": it}
        return {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(it).decode()}"},
        }

    return [{"role": "user", "content": list(map(part, parts))}]


@pytest.mark.parametrize(
    "model_type", ["llava", *map(swept, ["qwen3_vl", "gemma3", "mistral3", "qwen3_5", *NEWER_CUTS])]
)
def test_two_images_of_different_sizes(tmp_path, model_type):
    bundle, model, processor = seer(model_type, 2)
    flags = [
        f"--image={tmp_path / str(at)}"
        for at, file in enumerate(FILES)
        if (tmp_path / str(at)).write_bytes(file)
    ]
    out = tmp_path / "out.safetensors"
    result = shardc(
        "run",
        bundle,
        "--prompt=Which?",
        *flags,
        "--max-new-tokens=5",
        "--ignore-eos",
        "--outputs",
        out,
    )
    assert result.exit_code == 0, result.output
    settings = {
        "max_new_tokens": 5,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted = model.generate(**processed(processor, [*FILES, "Which?"]), **settings)
    assert_close(load_file(out)["logits"][0], torch.cat(wanted.logits), 1e-4)
    verdict = json.loads(shardc("verify", bundle, "--json").stdout)
    assert verdict["ok"]
    assert "features" in {it["result"] for it in verdict["checks"]}


@pytest.mark.parametrize(("model_type", "ranks"), [swept("gemma3", 2), swept("qwen3_vl", 2), ("qwen3_vl", 1)])
def test_images_across_chunks_beside_other_rows_and_after_an_equal_text(model_type, ranks):
    bundle, model, processor = seer(model_type, ranks)
    filler = "x" * 248  # so that an image lies across the end of the first chunk
    asked = [[filler, FILES[0], "a", FILES[1]], ["No image"], [filler, noise_image(49, 30), "a", FILES[1]]]
    with sharding.load(bundle) as loaded:
        answers = loaded.generate(list(map(as_message, asked)), max_new_tokens=6, ignore_eos=True)
    for parts, answer in zip(asked, answers, strict=True):
        wanted = model.generate(**processed(processor, parts), max_new_tokens=6, eos_token_id=None)
        assert answer.tokens == wanted[0, -6:].tolist()


def test_the_server_takes_data_urls_and_fetches_nothing():
    bundle, model, processor = seer("llava", 2)
    wanted = model.generate(**processed(processor, [FILES[0], "a"]), max_new_tokens=6, eos_token_id=None)
    settings = {"model": "tiny", "max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}
    with serving(bundle) as (_, client):
        answer = client.chat.completions.create(messages=as_message([FILES[0], "a"]), **settings)
        assert answer.choices[0].message.content == processor.decode(wanted[0, -6:], skip_special_tokens=True)
        assert answer.usage.total_tokens == wanted.shape[1]
        linked = {"type": "image_url", "image_url": {"url": str(client.base_url.join("/health"))}}
        with pytest.raises(openai.BadRequestError, match="not a data URL"):
            client.chat.completions.create(messages=[{"role": "user", "content": [linked]}], **settings)


def test_a_tools_result_is_the_same_text_with_and_without_images(tmp_path):
    bundle, model, processor = seer("llava", 2)
    shutil.copytree(bundle.parent / "model", tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(
        "{% for m in messages %}<s>{% if m.role == 'tool' %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [*as_message([FILES[0], "a"]), {"role": "tool", "content": "wet"}]
    inputs = processor(text="<s><image>a<s>wet", images=Image.open(io.BytesIO(FILES[0])), return_tensors="pt")
    with sharding.load(bundle, weights=tmp_path / "model") as loaded:
        answer = loaded.chat(messages, max_new_tokens=6, ignore_eos=True)
    assert answer.tokens == model.generate(**inputs, max_new_tokens=6, eos_token_id=None)[0, -6:].tolist()


@pytest.mark.parametrize("model_type", ["llava", "mistral3"])
def test_a_config_without_architectures_plans_as_with_them(tmp_path, model_type):
    write_seer(tmp_path / "model", model_type)
    (tmp_path / "plan.yaml").write_text("weights: model\ninputs: [text, image]\nparallel: {tensor: 2}\n")
    wanted = json.loads(shardc("plan", tmp_path / "plan.yaml", "--json").stdout)
    config = json.loads((tmp_path / "model/config.json").read_text())
    del config["architectures"]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    result = shardc("plan", tmp_path / "plan.yaml", "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["devices"] == wanted["devices"]


WITHOUT_TORCH = """
import json, pathlib, sys
from PIL import Image
from sharding.frontends.tokenizing import import_transformers_without_torch, load_processor
import_transformers_without_torch()
sys.modules["torch"] = None
for folder in map(pathlib.Path, sys.argv[1:]):
    processor = load_processor({it.name: it for it in folder.iterdir()}, "it", folder.name)
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.open(folder / "image")}]}]
    made = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="np")
    tokens = processor._get_num_multimodal_tokens(image_sizes=[(30, 50)]).num_image_tokens
    mark = 10 if folder.name == "llama4" else 4
    is_counted = made["input_ids"][0].tolist().count(mark) == sum(tokens)
    print(json.dumps([is_counted, made["pixel_values"].tolist()]))
"""


def test_processors_work_without_torch_as_run_and_serve_load_them(tmp_path):
    wanted = []
    for model_type in CUTS:
        _, processor = write_seer(tmp_path / model_type, model_type)
        (tmp_path / model_type / "image").write_bytes(FILES[0])
        wanted.append([True, processed(processor, FILES[:1])["pixel_values"].tolist()])
    command = [sys.executable, "-c", WITHOUT_TORCH, *(tmp_path / it for it in CUTS)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert list(map(json.loads, result.stdout.splitlines())) == wanted, result.stderr


def claiming_size(width, height):
    file, header = noise_image(1, 1), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_images_are_bounded_by_the_values_that_the_processor_makes(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXEL_VALUES", 5000)
    with sharding.load(seer("qwen3_vl", 1)[0]) as loaded:
        # A picture of 8 x 8 pixels is 4 patches of 96 values. That of 64 x 64 is never decoded.
        assert loaded.chat(as_message([noise_image(8, 8)]), max_new_tokens=1).tokens
        with pytest.raises(sharding.InputError, match="would make 24,576 pixel values"):
            loaded.chat(as_message([claiming_size(64, 64)]))


def test_refusals():
    url = [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "https://example.invalid/a"}}],
        }
    ]
    with sharding.load(seer("llava", 2)[0]) as loaded:
        for messages, cause in (
            (url, "not a data URL"),
            (as_message([b"text"]), "format is unknown"),
            (as_message([FILES[0][:100]]), "truncated"),
            (as_message([claiming_size(11_000, 10_000)]), "100,000,000 pixels"),
            (as_message([claiming_size(2**20, 2**20)]), "100,000,000 pixels"),
            (as_message([claiming_size(100_000, 2)]), "100000 x 2 past the limit of 25,000,000 pixels"),
            (as_message([claiming_size(9, 9)] * 60), "have 2160 tokens"),
            (as_message(FILES * 33), "limit of 64"),
            (as_message(["<image>", FILES[0]]), "processor cannot take|do not fill"),
        ):
            with pytest.raises(sharding.InputError, match=cause):
                loaded.chat(messages)
    with sharding.load(exported()) as loaded, pytest.raises(sharding.InputError, match="takes no images"):
        loaded.chat(as_message(FILES))

import itertools
import json
import random
import re
from pathlib import Path

import pytest

from sharding.config import load_config
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_smollm2_shape


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_smollm2_shape(tmp_path / "model", num_hidden_layers=6, vocab_size=8192)


def init(options, weights="model"):
    return shardc("init", weights, *options.split())


def planned(config="out.yaml"):
    result = shardc("plan", config, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_stdout_is_the_config_and_stderr_the_reasons():
    result = init("--devices 2")
    Path("out.yaml").write_text(result.stdout)
    assert planned()["stages"] == [
        {"layers": [0, 1, 2], "devices": [0]},
        {"layers": [3, 4, 5], "devices": [1]},
    ]
    assert [" ".join(line.split()) for line in result.stderr.splitlines()] == [
        "pipeline x tensor fullest device traffic per token",
        "2 x 1 65.3 MiB 2.2 KiB",
        "1 x 2 73.6 MiB 74.7 KiB",
        "chose 2 x 1: narrow stages move the fewest bytes per token, and no --memory rules it out",
    ]


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ("--devices 6", 1),
        ("--devices 6 --memory 27MiB", 3),
        ("--devices 6 --tensor 2", 2),
        ("--devices 8", 2),
    ],
)
def test_the_narrowest_layout_that_fits_is_chosen(options, width):
    assert init(f"{options} -o out.yaml").exit_code == 0
    assert {len(stage["devices"]) for stage in planned()["stages"]} == {width}


@pytest.mark.parametrize("seed", range(4))
def test_unequal_memory_is_filled_as_evenly_as_brute_force_can(model, seed):
    generator = random.Random(seed)
    width = generator.randint(1, 2)
    budgets = [generator.randint(45, 200) * 2**20 for _ in range(3 * width)]
    options = f"--devices {3 * width} --tensor {width} --memory {','.join(map(str, budgets))} -o out.yaml"
    assert init(options).exit_code == 0

    def worst(totals):
        return max(total / min(budgets[n - n % width :][:width]) for n, total in enumerate(totals))

    def totals(edges):
        stages = [
            {"layers": f"{start}-{stop - 1}", "devices": list(range(n * width, (n + 1) * width))}
            for n, (start, stop) in enumerate(itertools.pairwise([0, *edges, 6]))
        ]
        return [device.total_bytes for device in plan_of(model, f"stages: {stages}").devices]

    best = min(worst(totals(edges)) for edges in itertools.combinations(range(1, 6), 2))
    assert worst([it["weight_bytes"] + it["cache_bytes"] for it in planned()["devices"]]) == best


def test_when_nothing_fits_each_suggestion_does(model):
    result = init("--devices 2 --memory 50MiB -o out.yaml")
    assert (result.exit_code, Path("out.yaml").exists()) == (1, False)
    assert "in the nearest, 2 x 1, device 1 is 15.3 MiB over its budget of 50.0 MiB" in result.stderr
    memory, devices, limits = re.search(
        r"fit with (.*), or (.*), or a smaller cache: `(.*)`", result.stderr
    ).groups()
    assert init(f"--devices 2 {memory}").exit_code == init(devices).exit_code == 0
    assert (
        max(it.total_bytes for it in plan_of(model, f"parallel: {{pipeline: 2}}\n{limits}").devices)
        < 50 * 2**20
    )


@pytest.mark.parametrize("name", ["no", "a: b #c", "010", "模型 *", "~draft", "it's"])
def test_the_weights_are_found_from_where_the_config_lands(model, name):
    model.rename(name)
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    for output in ("out.yaml", "new/folder/out.yaml", "link/out.yaml"):
        assert init(f"--devices 2 -o {output}", f"./{name}").exit_code == 0
        config = load_config(output)
        assert not Path(config.weights).is_absolute()
        assert Path(config.weights_location).samefile(name)


def test_an_absolute_path_stays_absolute(model):
    init("--devices 1 -o sub/out.yaml", model)
    assert load_config("sub/out.yaml").weights == str(model)


def test_only_its_own_unedited_output_is_replaced():
    assert init("--devices 1 -o out.yaml").exit_code == init("--devices 2 -o out.yaml").exit_code == 0
    edited = Path("out.yaml").read_text().replace("batch: 4", "batch: 8")
    Path("out.yaml").write_text(edited)
    result = init("--devices 3 -o out.yaml")
    assert (result.exit_code, Path("out.yaml").read_text()) == (2, edited)
    assert "out.yaml exists and is not an unedited config" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--devices 4 --tensor 3", "4 devices do not make whole stages of 3"),
        ("--devices 10 --tensor 10", "the most that works is 9"),
        ("--devices 14 --tensor 2", "the most that works below that is 12"),
        ("--devices 11", "the most that works below that is 10"),
        ("--devices 99999999999 --memory 1GB", "the limit is 4,096"),
        ("--devices 3 --memory 1GB,2GB", "--memory has 2 sizes for 3 devices"),
        ("--devices 2 --memory 1,5GB", "only some of the sizes in `1,5GB` have a unit"),
        ("--devices 2 --memory lots", "is not an amount of memory"),
        ("--devices 2 -o model", "model is a folder"),
    ],
)
def test_refusals(options, message):
    result = init(options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr

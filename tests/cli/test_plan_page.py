import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.cli import shardc
from tests.support.plans import write_config, write_smollm2_shape
from tests.support.sparse import write_sparse_llama

# Appended to a copy of the page; Chromium prints the title with the rest of the document.
MEASURE = """<script>
const box = (element) => element.getBoundingClientRect();
const devices = [...document.querySelectorAll(".device")];
const style = getComputedStyle(document.body);
document.title = JSON.stringify({
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  height: document.documentElement.scrollHeight,
  colours: [style.color, style.backgroundColor].map((colour) => Number(colour.match(/\\d+/)[0])),
  rows: devices.map((device) => [box(device.children[0]).top, box(device.children[0]).bottom]),
  shares: devices.map((device) => ["weights", "cache"].map(
    (part) => box(device.querySelector("." + part)).width
      / box(device.querySelector(".track") ?? device).width)),
  dots: Object.fromEntries([...document.querySelectorAll(".layout circle")].map((dot) => {
    const [own, plot] = [dot, dot.closest("svg")].map(box);
    return [dot.textContent, [(own.x - plot.x) / plot.width, (own.y - plot.y) / plot.height]];
  })),
  requests: performance.getEntriesByType("resource").length,
});
</script>"""


def measure(page, folder, *flags):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "this test needs Chromium on PATH"
    probe = folder / "probe.html"
    probe.write_text(page.read_text() + MEASURE)
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, "--headless", "--disable-gpu", "--no-first-run", *quiet, *sandbox, *flags]
    command += [f"--user-data-dir={folder / 'profile'}", "--dump-dom", probe.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", document)[1]))


@pytest.mark.parametrize(("dark", "width"), [(False, 1200), (True, 520)])
def test_126_layers_on_16_devices_in_a_browser(tmp_path, dark, width):
    text = "parallel: {pipeline: 4, tensor: 4}\nmemory: 80GB\nlimits: {context: 32768}"
    config, page = write_config(write_sparse_llama(tmp_path / "model", "405B"), text), tmp_path / "plan.html"
    devices = json.loads(shardc("plan", config, "--html", page, "--json").stdout)["devices"]
    seen = measure(
        page, tmp_path, f"--window-size={width},900", f"--blink-settings=preferredColorScheme={int(not dark)}"
    )
    assert (seen["overflow"], seen["requests"]) == (0, 0)
    assert seen["height"] < 3000
    ink, paper = seen["colours"]
    assert (ink - paper if dark else paper - ink) > 200
    edges = [edge for row in seen["rows"] for edge in row]
    assert edges == sorted(edges)
    for device, shares in zip(devices, seen["shares"], strict=True):
        assert shares == pytest.approx(
            [device["weight_bytes"] / 80e9, device["cache_bytes"] / 80e9], abs=0.005
        )


def test_the_page_tells_traffic_rules_and_excess_and_keeps_text_as_text(tmp_path):
    model, page = write_smollm2_shape(tmp_path / "model", num_hidden_layers=4), tmp_path / "plan.html"
    text = 'parallel: {pipeline: 2, tensor: 2}\nmemory: 50MiB\nrules: {"*[<b>u]p_proj.weight": {split: 0}}'
    assert shardc("plan", write_config(model, text, "<img src=x>.yaml"), "--html", page).exit_code == 1
    source = page.read_text()
    assert not re.search(f"<img|<b>|<script|{re.escape(str(tmp_path))}", source)
    shown = " ".join(html.unescape(re.sub("<[^>]*>", " ", source)).split())
    assert '"*[<b>u]p_proj.weight": {split: 0} <img src=x>.yaml:4' in shown
    assert "is 37.6 KiB over 50.0 MiB" in shown
    assert "the hidden state, 2.2 KiB per token" in shown
    assert "5 collectives among its devices, 22.5 KiB per token" in shown  # the embedding, and two a layer
    assert "rank 0: 0:128 rank 1: 64:192 shards overlap" in shown


def test_the_plot_puts_quick_layouts_left_and_fruitful_ones_high(tmp_path):
    text = "parallel: {tensor: 8}\ntarget: l40s\ndtype: bfloat16\nlimits: {batch: 512, context: 1024}"
    config, page = write_config(write_sparse_llama(tmp_path / "model", "70B"), text), tmp_path / "plan.html"
    assert shardc("plan", config, "--html", page).exit_code == 0
    dots = measure(page, tmp_path, "--window-size=1200,900")["dots"]
    assert list(dots) == ["1 x 8", "8 x 1", "4 x 2", "2 x 4"]
    assert all(0 < share < 1 for dot in dots.values() for share in dot)
    assert dots["1 x 8"][0] < dots["2 x 4"][0] < dots["8 x 1"][0]
    assert dots["2 x 4"][1] < dots["8 x 1"][1]

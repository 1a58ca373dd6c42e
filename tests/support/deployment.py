"""The files that deploy shardc, as their tools read them."""

import configparser
import json
import re
import shlex

import yaml

from tests.support.manual import ROOT


def action():
    return yaml.safe_load((ROOT / "action.yml").read_text())


def instructions(name):
    """The arguments of the Containerfile's instructions of this name."""
    return re.findall(rf"(?m)^{name} (.*)$", (ROOT / "deploy/Containerfile").read_text())


def pod():
    return next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]


def unit():
    (parser := configparser.ConfigParser()).read(ROOT / "deploy/shardc.service")
    return parser["Service"]


def serve_arguments():
    return {
        "container": json.loads(instructions("CMD")[0]),
        "kubernetes": pod()["containers"][0]["args"],
        "systemd": shlex.split(unit()["ExecStart"])[1:],
    }

"""`shardc`, with a model that thinks, calls a tool and repeats its result. The rest is a real server."""

import json
import re

from shardc_cli.main import main

from sharding.runtime import hosting
from tests.server.puppets import Puppet

# The first of these that a client offers is called. The command lines bring their own.
CALLS = {
    "get_weather": {"city": "Paris"},
    "exec_command": {"cmd": "cat weather.txt"},
    "read": {"filePath": "weather.txt"},
}


def script(prompt: str) -> str:
    results = re.findall(r"<s>tool [^:]*:(.*?)</s>", prompt, re.DOTALL)
    name = next((name for name in CALLS if f'"name": "{name}"' in prompt), None)
    if name and not results:
        call = json.dumps({"name": name, "arguments": CALLS[name]})
        return f"<think>\nI need the weather.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    found = re.search(r"hail \d+", "".join(results))
    return f"<think>\nNow I know.\n</think>\n\nThe forecast is {found[0] if found else 'unknown'}."


Puppet.script = staticmethod(script)
hosting.InputProcessor = Puppet
main()

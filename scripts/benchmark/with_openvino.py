"""Times OpenVINO GenAI, in an environment of its own. It takes a model's folder, the cores and a request."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

folder, cores, asked = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
prompts = [openvino.Tensor(np.array([it], np.int64)) for it in asked["prompts"]]
settings = genai.GenerationConfig(max_new_tokens=asked["new"], ignore_eos=True)
warming = genai.GenerationConfig(max_new_tokens=2, ignore_eos=True)
short, scheduling = openvino.Tensor(np.arange(32)[None]), genai.SchedulerConfig()
scheduling.enable_prefix_caching, scheduling.max_num_seqs = False, asked["at_once"]
if asked["at_once"] == 1:
    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=cores)
    pipeline.generate(short, warming)
    times = pipeline.generate(prompts[0], settings).perf_metrics
    print(json.dumps({"first": times.get_ttft().mean / 1000, "each": times.get_tpot().mean / 1000}))
else:
    batching = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", {"INFERENCE_NUM_THREADS": cores})
    batching.generate([short], [warming])
    began = time.perf_counter()
    for first in range(0, len(prompts), asked["at_once"]):
        batching.generate(own := prompts[first : first + asked["at_once"]], [settings] * len(own))
    print(json.dumps({"all": time.perf_counter() - began}))

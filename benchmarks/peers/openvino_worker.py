"""Run OpenVINO GenAI in its own environment: `openvino_worker.py MODEL THREADS LONG`.

It reads `[prompts, new tokens]` as lines of JSON, and answers each with an empty line once it has generated them.
"""

import json
import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048
settings = {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
if int(sys.argv[3]):  # long contexts are compared at equal precision; its default cache has 8 bits
    scheduler.cache_size, scheduler.enable_prefix_caching, settings["KV_CACHE_PRECISION"] = 4, True, "bf16"
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", settings)
for line in sys.stdin:
    prompts, new = json.loads(line)
    config = genai.GenerationConfig(max_new_tokens=new, ignore_eos=True)
    pipeline.generate([ov.Tensor(np.array([row])) for row in prompts], [config] * len(prompts))
    print(flush=True)

"""Run layers with each launch replaced by compiling its kernel for one GPU: python -m tests.cuda.compile_all 90

It prints the name of each kernel, and fails if one exceeds the shared memory or spills registers in an inner loop.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from lowbit.core.batch import BatchLimits, RowSampling, SamplingMetadata
from lowbit.core.weight import WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import CausalConv, Linear, Norm
from lowbit.graph.specs import AttentionSpec, LatentAttentionSpec, Routing
from tests.cuda import cases
from tests.cuda.cases import make_rope, random_rows, random_weight, to_ref
from tests.cuda.targets import AMPERE, kernel_backend
from tests.support.steps import LoadedGraph, embed_rows, make_prompt_batch

LIMITS = BatchLimits(num_tokens=2048, num_sequences=1, num_logit_rows=1, context_length=2048, num_blocks=65)


def disassemble(cubin):
    """Return the instructions by address."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", listing)}


def count_inner_loop_spills(instructions):
    """Return the count of local-memory accesses in the shortest loop that has a tensor-core instruction."""
    loops = []
    for end, text in instructions.items():
        if branch := re.search(r"BRA.* 0x([0-9a-f]+)", text):
            body = [other for address, other in instructions.items() if int(branch[1], 16) <= address <= end]
            if any("MMA" in other for other in body):
                # An unconditional branch ends a spin wait on Blackwell, and a long loop on Ampere, so it ranks last.
                loops.append((not re.search(r"@|UP", text), len(body), body))
    *_, inner_loop = min(loops)
    return sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in inner_loop)


def compile_launch(target, kernel, *arguments, grid, warmup, **keywords):
    """As `JITFunction.run` does, with the same specialization to the arguments' alignment."""
    gpu = GPUTarget("cuda", 10 * target.capability[0] + target.capability[1], 32)
    backend = make_backend(gpu)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), gpu, options.__dict__)
    assert compiled.metadata.shared <= target.shared_memory_bytes, (kernel, keywords, compiled.metadata.shared)
    if kernel.__name__ in ("matmul", "attend"):
        assert count_inner_loop_spills(disassemble(compiled.asm["cubin"])) == 0, (kernel, keywords)
    print(kernel.__name__)


def run_graph(backend, build, size, row_counts):
    model = LoadedGraph(ModelGraph({LOGITS: build(embed_rows(random_rows(1, size)))}), backend, LIMITS)
    for row_count in row_counts:
        model(make_prompt_batch([0] * row_count))
    return model.runner


def compile_linear_layers(backend):
    row_counts = {"w4-g128": [1, 64, 256], "w4-g64-act-order": [16], "w8-g64-zeros": [16], "w8a8-static": [200]}
    for name, counts in (row_counts | {"fp8-weights": [16], "fp8-block": [1]}).items():
        run_graph(backend, partial(Linear, weight=to_ref(random_weight(name, 128, 1024))), 1024, counts)
    mlp = cases.make_random_mlp("w4-g128", 0, 256, 256)
    run_graph(backend, partial(cases.apply_mlp, mlp), 256, [2048])
    routing = Routing(2, "sigmoid", num_groups=2, top_k_groups=1, group_score_terms=2, normalize=True)
    gain = cases.to_tensor_ref(np.ones(256, np.float32))
    run_graph(backend, lambda x: Norm(x + cases.apply_experts([mlp] * 4, routing, x), "rms", gain, 1e-5), 256, [1])


def compile_other_layers(backend):
    run_graph(backend, partial(cases.apply_attention, AttentionSpec(4, 1, 128, 0.1, make_rope(128), 99)), 768, [2])
    spec = LatentAttentionSpec(16, 512, 128, 64, 128, 0.1, make_rope(64, interleaved=True))
    run_graph(backend, partial(cases.apply_latent_attention, spec, "float"), 16 * 192 + 576, [2, 2048])
    run_graph(backend, partial(CausalConv, weight=cases.to_tensor_ref(random_rows(128, 1, 3))), 128, [2])
    head = to_ref(random_weight("float", 20_000, 128), WeightRole.HEAD)
    run_graph(backend, partial(Linear, weight=head), 128, [1]).submit_sampling(SamplingMetadata([RowSampling(1.0)]))


if __name__ == "__main__":
    target = replace(AMPERE, device=torch.device("cpu"), capability=divmod(int(sys.argv[1]), 10), dtype=torch.bfloat16)
    JITFunction.run = lambda *arguments, **keywords: compile_launch(target, *arguments, **keywords)
    backend = kernel_backend(Precision(reference=False), target)
    compile_linear_layers(backend)
    compile_other_layers(backend)

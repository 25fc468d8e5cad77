"""Compiles the kernels of experts, latent attention and the sampler's filters for cards that are not here.

python -m tests.reference_engine.offline ARCH...
"""

import json
import sys

import torch

from attnlib.reference_engine.kernels import Experts, Linear, Norm, Routing
from attnlib.reference_engine.kernels.fused import FusedKernels
from tests.backends import sass
from tests.backends.offline import compiling_for


def launch(kernels):
    stacked, logits = torch.empty(65, 256, 256, dtype=torch.bfloat16), torch.empty(64, 64)
    experts = Experts(stacked, stacked[:, :, :128], Linear(logits), Routing(4, True, 2.5, 8, 2), logits[0])
    for tokens in (1, 2000):  # the smallest tile and the largest
        (ids, weights), x = kernels.route(logits.new_empty(tokens, 64), experts), stacked.new_empty(tokens, 256)
        kernels.add_experts(x, experts, ids, weights, "silu", x)
    kernels.latent_rope(stacked[:4, :16, :64], x[:4], logits, torch.arange(4), Norm(x[0, :192], 1e-6))
    kernels.penalize(x.float(), ids, logits[:1, :5].numpy())
    kernels.truncate(logits.new_empty(1, 9000), logits[:1, :5].numpy())


if __name__ == "__main__":
    for arch in sys.argv[1:]:
        with compiling_for(arch) as built:
            launch(FusedKernels(arch in ("sm90", "sm100"), 132 if arch == "sm90" else 0))
        for kernel in built:
            unset = sass.unset_registers(sass.disassemble(kernel)) if arch == "sm90" else []
            print(json.dumps([arch, kernel.name, kernel.metadata.shared, unset]))

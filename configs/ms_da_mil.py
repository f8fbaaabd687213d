"""MS-DA-MIL: DCAMIL's bags at two scales; a network for each, then one head on both."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import stage, term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr", {"input.surround": True})
    config.model = {
        "network": "ms_da_mil",
        "backbone": "resnet18",
        "width": 512,
        "attention_width": 128,
        "domain_width": 256,
        "reversal_rate": 0.001,
    }
    config.loss = {
        "cls": term("each_head", per_head="cross_entropy"),
        "window_domain": term("domain_cross_entropy", output="window_domain_logits"),
        "surround_domain": term("domain_cross_entropy", output="surround_domain_logits"),
    }
    first_parts = ("backbone", "window_head", "surround_head", "window_domain_net", "surround_domain_net")
    config.stages = {
        "1_scales": stage(0.5, ("cls", "window_domain", "surround_domain"), ("joint_head",), joint=False),
        "2_joint": stage(0.5, ("cls",), first_parts, joint=True),
    }
    return config

"""From `config.model` to a module."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

from vcc_jax.errors import UserError, choose, suggest
from vcc_jax.models.base import Model

MODELS = {
    "vcc_net": "vcc_jax.models.vcc_net:VCCNet",
    "cnn": "vcc_jax.models.xray.base:ConvClassifier",
    "vit": "vcc_jax.models.xray.transformers:ViT",
    "swin": "vcc_jax.models.xray.transformers:Swin",
    "vig": "vcc_jax.models.xray.vig:ViG",
    "m_sen": "vcc_jax.models.xray.m_sen:MSEN",
    "eml_net": "vcc_jax.models.xray.eml_net:EMLNet",
    "deepgaze": "vcc_jax.models.xray.deepgaze:DeepGaze",
    "ga_net": "vcc_jax.models.xray.class_maps:GANet",
    "iaa": "vcc_jax.models.xray.class_maps:IAA",
    "gg_cam": "vcc_jax.models.xray.class_maps:GazeGuidedCAM",
    "eg_vit": "vcc_jax.models.xray.eg_vit:EGViT",
    "gaze_gnn": "vcc_jax.models.xray.gaze_gnn:GazeGNN",
    "gaze_mtl": "vcc_jax.models.xray.gaze_mtl:GazeMTL",
    "dcamil": "vcc_jax.models.fundus.dcamil:DCAMIL",
    "ab_mil": "vcc_jax.models.fundus.ab_mil:ABMIL",
    "clam": "vcc_jax.models.fundus.clam:CLAM",
    "dsmil": "vcc_jax.models.fundus.dsmil:DSMIL",
    "la_mil": "vcc_jax.models.fundus.la_mil:LAMIL",
    "loss_attention": "vcc_jax.models.fundus.loss_attention:LossAttention",
    "mil_vt": "vcc_jax.models.fundus.mil_vt:MILVT",
    "ms_da_mil": "vcc_jax.models.fundus.ms_da_mil:MSDAMIL",
}


def _resolve(network: object) -> type[Model]:
    if isinstance(network, str):
        network = pkgutil.resolve_name(choose(MODELS, network, "model.network"))
    if not (isinstance(network, type) and issubclass(network, Model)):
        raise UserError(f"model.network must be a name or a subclass of vcc_jax.Model, not {network!r}.")
    return network


def fields_of(network: str | type[Model]) -> dict[str, Any]:
    """The fields that a config can set, each with its default or else None."""
    return {
        field.name: None if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(_resolve(network))
        if field.name not in ("name", "parent", "classes")
    }


def build_model(settings: Mapping[str, Any], classes: int, domains: int) -> Model:
    """`settings["network"]` is a name above or a subclass of Model. The other keys are its fields."""
    fields = dict(settings)
    network = _resolve(fields.pop("network"))
    known = fields_of(network)
    if unknown := sorted(fields.keys() - known):
        raise UserError(f"{network.__name__} has no field model.{unknown[0]}. {suggest(unknown[0], known)}")
    if "domains" in known:
        fields["domains"] = domains
    return network(classes=classes, **fields)

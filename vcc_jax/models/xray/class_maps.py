"""Classifiers whose class-activation maps are trained towards gaze: GA-Net, IAA and EffNet+GG."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.layers.basic import Linear, parameter
from vcc_jax.layers.context import Context
from vcc_jax.layers.initialisers import constant
from vcc_jax.models.xray.base import ConvClassifier
from vcc_jax.ops.convolution import linear
from vcc_jax.ops.elementwise import widen
from vcc_jax.ops.maps import enlarge_to, minmax


class ClassMapClassifier(ConvClassifier):
    """Also "class_maps" (b h w classes) and each learned scalar. "attention" is the predicted class's map."""

    scalars: ClassVar[tuple[str, ...]] = ()  # For the loss terms; they start at 0.
    maps_train_head: ClassVar[bool] = False

    @nn.nowrap
    def classify(self, maps: list[Array], batch: Batch, context: Context) -> Outputs:
        features, head = widen(maps[-1]), Linear(self.classes, name="head")
        logits = head(features.mean((1, 2)))
        kernel: Array = head.get_variable("params", "kernel").astype(features.dtype)
        class_maps = linear(features, kernel if self.maps_train_head else jax.lax.stop_gradient(kernel))
        predicted = jnp.take_along_axis(class_maps, logits.argmax(-1)[:, None, None, None], -1)[..., 0]
        attention = minmax(enlarge_to(predicted, batch.image.shape[1:3]))
        scalars = {name: parameter(self, name, constant(0), ()) for name in self.scalars}
        return {"logits": logits, "class_maps": class_maps, "attention": attention} | scalars


class GANet(ClassMapClassifier):
    """Wang et al., IEEE TMI 2022."""

    scalars: ClassVar[tuple[str, ...]] = ("log_gaze_uncertainty",)


class IAA(ClassMapClassifier):
    """Gao et al., CSCW 2022."""

    backbone: str = "resnet50"


class GazeGuidedCAM(ClassMapClassifier):
    """Zhu, Salcudean and Rohling, VINCI 2022."""

    backbone: str = "efficientnet_b0"

    scalars: ClassVar[tuple[str, ...]] = ("log_map_scale", "log_class_uncertainty", "log_gaze_uncertainty")
    maps_train_head: ClassVar[bool] = True

"""The model for each config."""

import math

from lwt_engine.models.base import AnyModel, Shapes
from lwt_engine.models.decoder import Decoder
from lwt_engine.models.lwt import LWT
from lwt_engine.models.microgpt import MicroGPT
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import CONFIGS

FAMILIES: dict[str, type[AnyModel]] = dict.fromkeys(CONFIGS, Decoder)
FAMILIES |= {"lwt": LWT, "microgpt": MicroGPT}


def tensor_shapes(config: ModelConfig) -> Shapes:
    return FAMILIES[config.model_type].tensor_shapes(config)


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, tensor_shapes(config).values()))

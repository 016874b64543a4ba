"""The model for each `model_type` of `config.CONFIGS`."""

from lwt_engine.config import ModelConfig
from lwt_engine.models.base import AnyModel, Shapes
from lwt_engine.models.lwt import LWT
from lwt_engine.models.mamba2 import Mamba2
from lwt_engine.models.microgpt import MicroGPT

FAMILIES: dict[str, type[AnyModel]] = {"lwt": LWT, "mamba2": Mamba2, "microgpt": MicroGPT}


def tensor_shapes(config: ModelConfig) -> Shapes:
    return FAMILIES[config.model_type].tensor_shapes(config)

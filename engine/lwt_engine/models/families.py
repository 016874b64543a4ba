"""The model for each `model_type` of `config.CONFIGS`."""

from lwt_engine.models.base import AnyModel, Shapes
from lwt_engine.models.lwt import LWT
from lwt_engine.models.mamba2 import Mamba2
from lwt_engine.models.microgpt import MicroGPT
from lwt_engine.shared.configs.base import ModelConfig

FAMILIES: dict[str, type[AnyModel]] = {"lwt": LWT, "mamba2": Mamba2, "microgpt": MicroGPT}


def tensor_shapes(config: ModelConfig) -> Shapes:
    return FAMILIES[config.model_type].tensor_shapes(config)

"""Where transformers and TRL would hide work from a trace, or change the model with each batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from amppass import _torch
from amppass.integrations._common import replaced

# On a GPU, TRL's loss launches Triton kernels. Told not to, it uses torch's ops, which we compile.
_TRITON_SWITCHES = ("trl.trainer.utils", "trl.kernels.chunked_logprob")
# It must not follow the batch: a loop whose stride changes holds a trace to one length.
_ALL_TOKENS = 2**30
_INPUT_HOOK = "make_inputs_require_grads"


@contextlib.contextmanager
def loss_in_plain_ops(inputs: Any) -> Iterator[None]:
    """Has TRL compute the same loss in a form that shows the graph which tokens count."""
    utils, kernels = cast(Any, map(sys.modules.get, _TRITON_SWITCHES))
    with contextlib.ExitStack() as scope:
        for module in filter(None, (utils, kernels)):
            scope.enter_context(replaced(module, _use_triton=_never))
        if hasattr(dpo := sys.modules.get("trl.trainer.dpo_trainer"), "flush_left"):
            scope.enter_context(replaced(dpo, flush_left=_to_the_left, flush_right=_to_the_right))
        # It writes tiles of logits into a buffer. A tile gets all tokens, and so fewer words.
        has_tiles = hasattr(kernels, "TOKEN_CHUNK_SIZE") and hasattr(
            utils, "_CHUNKED_LOGPROB_CHUNK_SIZE"
        )
        if has_tiles and isinstance(inputs, Mapping):
            tokens = sum(inputs[key].numel() for key in inputs if key.endswith("_ids"))
            tiles = max(tokens - 1, 0) // kernels.TOKEN_CHUNK_SIZE
            factor = 2 ** tiles.bit_length()  # each new one is a new trace
            words = max(utils._CHUNKED_LOGPROB_CHUNK_SIZE // factor, 1)
            scope.enter_context(replaced(kernels, TOKEN_CHUNK_SIZE=_ALL_TOKENS))
            scope.enter_context(replaced(utils, _CHUNKED_LOGPROB_CHUNK_SIZE=words))
        yield


def sorted_by_label(trainer: Any, inputs: Any) -> Any:
    """The KTO of TRL 0.24 branches on each row's label. Sorted, only their count takes a trace."""
    is_kto = any(kind.__name__ == "KTOTrainer" for kind in type(trainer).__mro__)
    if not (
        is_kto and type(labels := inputs.get("label")) is list and trainer.args.disable_dropout
    ):
        return inputs
    order = sorted(range(len(labels)), key=labels.__getitem__)
    return {
        key: rows[order] if isinstance(rows, Tensor) else [rows[index] for index in order]
        for key, rows in inputs.items()
    }


def _to_the_left(mask: Tensor, *others: Tensor) -> Any:
    """Moves the padding of each row to its end.

    TRL's own function also cuts off the empty columns, so its width would depend on the data.
    """
    width = mask.shape[1]
    columns = (mask.argmax(1, keepdim=True) + torch.arange(width, device=mask.device)) % width
    moved = tuple(each.gather(1, columns) for each in (mask, *others))
    return moved if others else moved[0]


def _to_the_right(*tensors: Tensor) -> Any:
    moved = _to_the_left(*(each.flip(1) for each in tensors))
    return tuple(each.flip(1) for each in moved) if tensors[1:] else moved.flip(1)


class InputHooks:
    """Each time that checkpointing is switched on, transformers hooks the embedding once more.

    TRL does so for every batch, and each new hook would need a trace. The first one does it all.
    """

    def __init__(self, model: nn.Module) -> None:
        self._models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
        self._embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding)]

    @contextlib.contextmanager
    def kept_at_one(self) -> Iterator[None]:
        is_hooked = False
        for hooks in map(_torch.forward_hooks, self._embeddings):
            keys = [k for k, hook in hooks.items() if getattr(hook, "__name__", "") == _INPUT_HOOK]
            is_hooked |= bool(keys)
            for key in keys[1:]:
                del hooks[key]
        with contextlib.ExitStack() as scope:
            for model in self._models if is_hooked else ():
                scope.enter_context(replaced(model, **_WITHOUT_SWITCHES))
            yield


def _never(device: Any) -> bool:
    return False


def _pass() -> None:
    pass


# The handles of the hooks are new after each evaluation.
_WITHOUT_SWITCHES = {
    "enable_input_require_grads": _pass,
    "disable_input_require_grads": _pass,
    "_require_grads_hooks": (),
    "_require_grads_hook": None,
}

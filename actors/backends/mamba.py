"""The Mamba-2 mixer in plain torch: all decoding sequences at once, and each prompt a chunk at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from actors.backends.batch import ForwardBatch
from actors.backends.groups import MambaSpec
from actors.backends.interface import Mixer
from actors.backends.staging import upload

_CHUNK_ROWS = 128  # The work within a chunk grows with its square, and the number of calls with its inverse.


class MambaStep:
    """One step's way through the layers of a Mamba group."""

    def __init__(self, group: MambaSpec, index: int, pool: Tensor, batch: ForwardBatch) -> None:
        self._group = group
        self._pool = pool
        slots = upload(batch.state_slots[index], pool.device).long()
        if (fresh := batch.offsets[batch.row_starts[:-1]] == 0).any():
            pool.index_fill_(0, upload(batch.state_slots[index][fresh], pool.device).long(), 0)
        decodes = batch.decodes
        prompts = list(enumerate(pairwise(batch.row_starts.tolist())))[decodes:]
        # Rows, and the slots of the equally long sequences that they belong to.
        self._runs = [(slice(0, decodes), slots[:decodes])] if decodes else []
        self._runs += [(slice(*rows), slots[span : span + 1]) for span, rows in prompts]

    def mix(self, projected: Tensor, mixer: Mixer, layer: int) -> Tensor:
        group, pages = self._group, self._pool[:, layer]
        histories = pages[:, : group.history_floats].unflatten(1, (group.taps - 1, group.channels))
        states = pages[:, group.history_floats :].unflatten(1, (group.heads, group.state_dim, group.head_dim))
        out = projected.new_empty(len(projected), group.width)
        for rows, slots in self._runs:
            own = projected[rows].float().unflatten(0, (len(slots), -1))
            gates, inputs, steps = own.split([group.width, group.channels, group.heads], dim=2)
            convolved, histories[slots] = _convolve(inputs, histories[slots], mixer)
            scanned, states[slots] = self._scan(convolved, steps, states[slots], mixer)
            out[rows] = (scanned * functional.silu(gates)).flatten(0, 1)
        return out

    def _scan(self, convolved: Tensor, steps: Tensor, state: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor]:
        group = self._group
        step_bias, rates, skips = mixer.heads
        steps = functional.softplus(steps + step_bias).clamp(group.least_step, group.most_step)
        # From here on, [sequences, heads, tokens, ...].
        x = convolved[..., : group.width].unflatten(2, (group.heads, -1)).transpose(1, 2)
        vectors = convolved[..., group.width :].unflatten(2, (2, group.bundles, -1)).permute(2, 0, 3, 1, 4)
        writes, reads = vectors.repeat_interleave(group.heads // group.bundles, dim=2)
        parts = x * steps.mT.unsqueeze(3), writes, reads, (steps * rates).mT
        outputs = []
        for chunk in zip(*(part.split(_CHUNK_ROWS, dim=2) for part in parts), strict=True):
            output, state = _scan_chunk(state, *chunk)
            outputs.append(output)
        return (torch.cat(outputs, dim=2) + x * skips[:, None, None]).transpose(1, 2).flatten(2), state


def _convolve(inputs: Tensor, history: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor]:
    """[sequences, tokens, channels] outputs, and the new history."""
    joined, tokens = torch.cat([history, inputs], dim=1), inputs.shape[1]
    total = mixer.bias
    for tap, weight in enumerate(mixer.taps):
        total = torch.addcmul(total, joined[:, tap : tap + tokens], weight)
    return functional.silu(total), joined[:, tokens:]


def _scan_chunk(
    state: Tensor, x: Tensor, writes: Tensor, reads: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Unrolls `state = decay * state + write xᵀ; y = readᵀ state` into products. Returns y and the state."""
    totals = log_decays.double().cumsum(2)  # Their differences are small beside them.
    between = (totals.unsqueeze(3) - totals.unsqueeze(2)).float().exp().tril()  # [..., to token, from token]
    from_start = totals.float().exp().unsqueeze(3)
    y = (reads @ writes.mT * between) @ x + (reads @ state) * from_start
    return y, state * from_start[:, :, -1:] + (writes.mT * between[:, :, -1:]) @ x

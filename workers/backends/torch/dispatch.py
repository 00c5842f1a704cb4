"""Brings the tokens of a whole mesh to its experts, and the results back.

Every rank sees every token, and adds the term of the shards that it holds. So no size depends on
the routing, and DP groups need to agree only once a pass. One rank alone routes a token: ranks
that round differently could otherwise break a near-tie between experts in different ways.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from workers.backends.torch.linear import padded
from workers.distributed.groups import Groups


class TokenDispatcher:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._busiest = 0  # the most tokens that a DP group has in this pass

    def sync_dp(self, tokens: int) -> bool:
        counts = self._groups.cpu_group.all_gather(torch.tensor([tokens]))
        self._busiest = int(counts.max())
        return self._busiest > 0

    def run(
        self,
        hidden: Tensor,
        route: Callable[[Tensor], Tensor],
        compute: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """`hidden` and the result are the same on the ranks of a TP group."""
        tp, ep, etp = self._groups.tp, self._groups.ep, self._groups.etp
        if tp.size == self._groups.mesh.size:  # every rank has every token already
            return tp.all_reduce(compute(hidden, tp.broadcast(route(hidden))))

        tokens, width = hidden.shape
        each = math.ceil(max(tokens / tp.size, self._busiest / self._groups.dp.size))
        sent = torch.cat([hidden, route(hidden)], dim=1)[tp.index * each :][:each]
        # Padding has no gate, and so costs no product. EP groups are the ones that cross nodes,
        # so they get the small end of both trips.
        everyone = etp.all_gather(ep.all_gather(padded(sent, each))).flatten(0, 2)
        terms = compute(everyone[:, :width], everyone[:, width:])
        own = ep.reduce_scatter(etp.reduce_scatter(terms.view(etp.size, ep.size, each, width)))
        return tp.all_gather(own).flatten(0, 1)[:tokens]

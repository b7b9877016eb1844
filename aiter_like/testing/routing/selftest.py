from functools import partial

import torch

from aiter_like.testing.routing.cases import ROUTERS, router_arguments, run_and_check_routing
from aiter_like.testing.selftest import Checks


def checks(device: torch.device) -> Checks:
    def route(model: str) -> None:
        run_and_check_routing(router_arguments(device, model, 9))

    for model in ROUTERS:
        yield model, partial(route, model)

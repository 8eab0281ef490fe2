"""Two slots that held different objects may come to hold the same one."""

import pytest
import torch
import torch.nn.functional as F
from support import batch, both_ways, mlp, state_of
from torch import nn


def replace_head(model):
    model[2] = nn.Linear(16, 4)


def assign_weights(model):
    model.load_state_dict(mlp().state_dict(), assign=True)


@pytest.mark.parametrize("replace", [replace_head, assign_weights])
def test_new_weights_train_once_a_new_optimizer_has_them(replace):
    def scenario(wrap):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

        step(*batch())
        replace(model)
        step(*batch()), step(*batch())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step(*batch()), step(*batch())
        return state_of(model)

    both_ways(scenario)


def test_a_write_through_one_slot_shows_in_the_other():
    def scenario(wrap):
        @wrap
        def step(first, second):
            first["gain"] = 3.0
            return torch.ones(()) * second["gain"]

        shared = {"gain": 2.0}
        return step({"gain": 2.0}, {"gain": 2.0}), step(shared, shared)

    both_ways(scenario)


def test_two_weights_that_are_tied_later_share_their_gradient():
    def scenario(wrap):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), batch()[0]

        @wrap
        def step():
            model[0].weight.grad = model[1].weight.grad = None
            model(x).sum().backward()

        step()
        model[1].weight = model[0].weight
        step()
        return model[0].weight.grad

    both_ways(scenario)

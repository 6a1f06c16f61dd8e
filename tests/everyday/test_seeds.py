"""Seeds and states of torch's generators, inside the call."""

import torch
import torch.nn.functional as F
from scenarios import traces
from torch.utils.checkpoint import checkpoint


@traces
def test_a_seed_holds_inside_fork_rng_alone(jit):
    def f(x, seed):
        early = torch.rand(3)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            fixed = torch.randn(x.shape)
        return early, x + fixed, torch.rand(3)

    g = jit(f)
    return [(g(torch.zeros(n), seed), torch.rand(1)) for n, seed in ((2, 1), (3, 2), (4, 1), (500, 2**40))]


@traces
def test_a_seed_outlasts_the_call_and_a_branch_takes_it_back(jit):
    def f(x):
        early = torch.rand(2)
        torch.manual_seed(7)
        return early, torch.rand(2) if x.sum() > 0 else x, torch.initial_seed()

    g = jit(f)
    return [(g(torch.full((2,), sign)), torch.rand(1)) for sign in (1.0, -1.0, 1.0, -1.0)]


@traces
def test_states_come_and_go_as_tensors(jit):
    def f(state):
        before = torch.get_rng_state()
        torch.set_rng_state(state)
        return before, torch.rand(2), torch.get_rng_state()

    g, state, seen = jit(f), torch.Generator().manual_seed(5).get_state(), []
    for _ in range(3):
        seen.append(g(state))
        state = seen[-1][0]
    return seen


@traces
def test_generators_of_the_program(jit):
    kept = torch.Generator()

    def f(x, seed):
        own = torch.Generator(x.device)
        first = torch.rand(2, generator=own)
        noise = torch.randn(x.shape, generator=own.manual_seed(seed))
        if noise.sum() > -1e9:
            x = x * torch.empty_like(x).bernoulli_(0.5, generator=kept.manual_seed(seed + 1))
        return first, (x + noise).sin() * torch.empty_like(x).bernoulli_(0.5, generator=own), own

    g, seen = jit(f), []
    for n in (2, 3, 4, 200):
        first, y, own = g(x := torch.randn(n, requires_grad=True), n)
        seen.append((first, y, torch.autograd.grad(y.sum(), x), own.get_state(), kept.get_state()))
    return seen


@traces
def test_backward_draws_the_seeded_mask_again(jit):
    def block(x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            x = F.dropout(x.sin())
        return F.dropout(x).exp()

    f, seen = jit(lambda x: checkpoint(block, x, use_reentrant=False).sum()), []
    for again in (False, False, True):
        x = torch.randn(16, requires_grad=True)
        seen.append((torch.autograd.grad(f(x), x, create_graph=again), torch.rand(1)))
    return seen

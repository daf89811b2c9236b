import itertools
import math

import pytest
import torch

import sota_fast as sf
from sota_fast.transport.points import transport_op
from tests.support import close, uniform


def features(device="cpu", dtype=torch.float64):
    """image, frozen_image, text, frozen_text and labels."""
    matrices = [uniform(rows, 4, seed=seed, dtype=dtype).to(device) for seed, rows in enumerate((5, 5, 3, 3))]
    return *(x.requires_grad_() for x in matrices), torch.tensor([2, 0, 2, 1, 0], device=device)


def cheapest_matching(x, y):
    return min((x - y[list(order)]).square().sum(1).mean() for order in itertools.permutations(range(len(y))))


def test_the_exact_losses_are_the_cheapest_matching(target):
    image, frozen_image, text, frozen_text, labels = inputs = features(target.device)
    joined = torch.cat([image, text[labels]], 1), torch.cat([frozen_image, frozen_text[labels]], 1)
    separate = cheapest_matching(image, frozen_image) + cheapest_matching(text, frozen_text)
    close(sf.ot_loss(image, frozen_image, backend=target.backend), cheapest_matching(image, frozen_image), atol=1e-14)
    close(sf.JointOTLoss(backend=target.backend)(*inputs), cheapest_matching(*joined) / 2, atol=1e-14)
    close(sf.SeparateOTLoss(backend=target.backend)(*inputs[:4]), separate / 2, atol=1e-14)


def test_points_far_from_the_origin_keep_their_matching(target):
    x = (1e4 + uniform(30, 8, dtype=torch.float32)).to(target.device)
    assert sf.ot_loss(x, x.flip(0), backend=target.backend) == 0


@pytest.mark.parametrize(("rows", "columns"), [(7, 4), (4, 7)])
def test_the_entropic_loss_is_sinkhorns_value(target, rows, columns):
    x, y = uniform(rows, 3).to(target.device), uniform(columns, 3, seed=1).to(target.device)
    expected = sf.sinkhorn(torch.cdist(x, y).square(), eps=0.05, tol=1e-10).value
    close(sf.ot_loss(x, y, 0.05, backend=target.backend), expected, atol=1e-10)


@pytest.mark.parametrize("eps", [1e-5, 1e-2, 0.3, 1, 100])
def test_the_divergence_of_a_shift_is_its_square(target, eps):
    x = torch.tensor([[0.0], [1.0]], dtype=torch.float64, device=target.device)
    close(sf.ot_loss(x, x + 0.01, eps, debias=True, backend=target.backend), 1e-4, atol=1e-11)
    assert 0 <= sf.ot_loss(x.float(), x.float() + 1e-6, eps, debias=True, backend=target.backend) < 1e-4


@pytest.mark.parametrize(("eps", "debias"), [(0, False), (0.1, False), (0.1, True)])
def test_gradients(target, eps, debias):
    target.skip_if_interpreted()
    inputs, options = features(target.device), {"eps": eps, "debias": debias, "backend": target.backend}
    assert torch.autograd.gradcheck(lambda x, y: sf.ot_loss(x, y, **options), inputs[:2] if eps == 0 else inputs[1:3])
    assert torch.autograd.gradcheck(sf.JointOTLoss(**options), inputs)
    assert torch.autograd.gradcheck(sf.SeparateOTLoss(**options), inputs[:4])


@pytest.mark.parametrize("eps", [0.0, 0.1])
@pytest.mark.parametrize("wants_y", [False, True])
def test_opcheck(target, eps, wants_y):
    target.skip_if_interpreted()
    x, y, *_ = features(target.device, torch.float32)
    arguments = x, y.requires_grad_(wants_y), wants_y, eps, math.inf, 1e-4, 100, False, target.backend
    assert set(torch.library.opcheck(transport_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_compiled_as_one_graph(eps):
    inputs = features("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    joint, separate = sf.JointOTLoss(eps), sf.SeparateOTLoss(eps)

    def total(*inputs):
        return joint(*inputs) + separate(*inputs[:4]) + sf.ot_loss(*inputs[:2], eps, debias=True)

    values = [function(*inputs) for function in (total, torch.compile(total, fullgraph=True))]
    torch.testing.assert_close(*([value, *torch.autograd.grad(value, inputs[:4])] for value in values))


@pytest.mark.parametrize("eps", [0, 0.1])
def test_autocast_and_no_grad(target, eps):
    *matrices, labels = features(target.device, torch.bfloat16)
    loss = sf.JointOTLoss(eps, backend=target.backend)
    with torch.autocast(target.device.type):
        value = loss(*matrices, labels)
        value.backward()
    with torch.no_grad():
        plain = loss(*(x.float() for x in matrices), labels)
    assert value.dtype == torch.float32
    close(value, plain, atol=1e-7)
    assert not plain.requires_grad
    assert matrices[0].grad.dtype == torch.bfloat16


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("eps", [0, 0.1])
def test_a_bad_value_reaches_the_loss_and_the_gradient(target, eps, bad):
    x = uniform(6, 3, dtype=torch.float32).to(target.device)
    x[2, 1] = bad
    loss = sf.ot_loss(x.requires_grad_(), torch.ones_like(x), eps, debias=True, backend=target.backend)
    assert not loss.isfinite()
    assert not torch.autograd.grad(loss, x)[0].isfinite().all()


@pytest.mark.filterwarnings("ignore::sota_fast.ConvergenceWarning")
def test_memory_does_not_grow_with_the_rounds():
    def peak_bytes(max_iter):
        x = uniform(200, 3).requires_grad_()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            sf.ot_loss(x, uniform(200, 3, seed=1), 0.02, tol=0, max_iter=max_iter, backend="reference").backward()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    assert 200 * 200 * 8 < peak_bytes(1000) <= 1.01 * peak_bytes(10)


@pytest.mark.gpu
def test_the_joint_loss_runs_in_a_cuda_graph(gpu):
    *matrices, labels = features(gpu.device, torch.float32)

    def step():
        return torch.autograd.grad(sf.JointOTLoss()(*matrices, labels), matrices[0])[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        gradient = step()
    matrices[0].data.copy_(matrices[1].flip(0))
    graph.replay()
    torch.testing.assert_close(gradient, step())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sf.ot_loss(x, x[:2]), "one to one"),
        (lambda x: sf.ot_loss(x, x[:, :2], 0.1), "same width"),
        (lambda x: sf.ot_loss(x[:0], x[:0]), "two matrices"),
        (lambda x: sf.ot_loss(x, x, -1), "eps must be"),
        (lambda x: sf.JointOTLoss()(x, x, x, x, torch.tensor([0, 1, 3])), "from 0 to the last row"),
        (lambda x: sf.JointOTLoss()(x, x, x, x, torch.tensor([0, -1, 2])), "from 0 to the last row"),
        (lambda x: sf.JointOTLoss()(x, x, x, x, torch.zeros(3)), "3 class numbers"),
        (lambda x: sf.SeparateOTLoss()(x, x, x, x[:2]), "text has 3 rows and frozen_text 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sf.InputError, match=message):
        call(torch.eye(3))

import copy
import os

import habana_frameworks.torch as htorch
import pytest
import torch
from habana_frameworks.torch.hpu.metrics import MetricNotFound, metric_global, metric_localcontext
from torch import nn

from gaudi_sim.ledger import ledger

LAZY = htorch.utils.internal.is_lazy()
BF16, FP32 = torch.bfloat16, torch.float32


def ones(*shape, dtype=FP32):
    return torch.ones(shape, dtype=dtype, device="hpu")


def syncs_of(action):
    before = ledger.totals["sync"]
    action()
    return ledger.totals["sync"] - before


def test_the_card_is_the_one_asked_for():
    assert torch.hpu is htorch.hpu
    assert torch.hpu.get_device_name() == os.environ["GAUDI_SIM_CARD"].upper()
    assert str(ones(1).device) == "hpu:0"


def test_training_gives_the_cpus_numbers():
    torch.manual_seed(0)
    host = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(24, 3))
    card, inputs = copy.deepcopy(host).to("hpu"), torch.randn(5, 2, 8)
    for model, batch in ((host, inputs), (copy.deepcopy(card), inputs.to("hpu")), (card, inputs.to("hpu"))):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(batch).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(card.cpu().state_dict(), host.state_dict())


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: ones(2) + torch.ones(2), RuntimeError, "same device"),
        (lambda: torch.cat([ones(2), torch.ones(2)]), RuntimeError, "same device"),
        (lambda: torch.tensor(1.0).add_(ones()), RuntimeError, "same device"),
        (lambda: ones(2, 2) @ ones(2, 2, dtype=BF16), RuntimeError, "same dtype"),
        (lambda: torch.ones(1).to("hpu:1"), RuntimeError, "one card"),
        (lambda: ones(1).numpy(), TypeError, "hpu"),
        (lambda: torch.hpu.synchronize(0), TypeError, "positional"),
        (lambda: torch.hpu.empty_cache(), AttributeError, "empty_cache"),
        (lambda: torch.hpu.random.get_rng_state("hpu:1"), RuntimeError, "one card"),
        (lambda: __import__("habana_frameworks.torch.hpex.hmp"), ImportError, "hmp"),
        (lambda: torch.hpu.Event().elapsed_time(torch.hpu.Event()), RuntimeError, "enable_timing"),
        (lambda: torch.distributed.init_process_group(), TypeError, "backend"),
    ],
)
def test_what_fails_on_a_card_fails_here(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_graphs_and_compile_belong_to_one_mode_each():
    compiled = torch.compile(lambda x: x + 1, backend="hpu_backend")
    if LAZY:
        with pytest.raises(Exception, match="PT_HPU_LAZY_MODE=0"):
            compiled(ones(2))
    else:
        assert compiled(ones(2)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="PT_HPU_LAZY_MODE=1"):
            torch.hpu.HPUGraph()


@pytest.mark.skipif(LAZY, reason="needs compile mode")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_op_that_dynamo_leaves_to_eager_mode_is_not_traced():
    def left_out(x):
        with torch.autocast("hpu", BF16):
            return torch.mm(x, x).resize_(4)

    left_out, graphs = torch.compiler.disable(left_out, recursive=False), []
    compiled = torch.compile(lambda x: left_out(x + 1), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(ones(2, 2)).tolist() == [8] * 4
    assert len(graphs) == 1


def test_the_names_that_deepspeed_and_optimum_habana_call():
    hpu = htorch.core.hpu
    assert hpu is torch.hpu
    assert hpu.is_lazy() == LAZY
    kept = ones(256)
    assert hpu.max_memory_reserved() == hpu.memory_cached() == hpu.memory_stats()["Limit"]
    assert hpu.memory_usage() == hpu.memory_allocated() >= kept.nbytes
    hpu.reset_accumulated_memory_stats()
    del kept
    assert (hpu.memory_stats()["NumAllocs"], hpu.memory_stats()["NumFrees"] > 0) == (0, True)
    hpu.set_stream(side := hpu.Stream())
    assert hpu.current_stream(0) is side
    hpu.set_stream(hpu.default_stream(0))
    with torch.autocast("hpu", BF16):
        assert hpu.is_autocast_hpu_enabled()
    assert not hpu.is_autocast_hpu_enabled()


@pytest.mark.parametrize(
    ("action", "count"),
    [
        (lambda x: (x * 2).softmax(0).sum(), 0),
        (lambda x: torch.where(x > 0, x, 0)[torch.tensor([0])], 0),
        (lambda x: x.repeat_interleave(x.long(), output_size=3), 0),
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: torch.empty(3).copy_(x), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.__setitem__(x > 0, 2), 1),
        (lambda x: x.unique(), 1),
        (lambda x: x.unique_consecutive(), 1),
        (lambda x: x.half().roll(1), 1),
        (lambda x: torch.hpu.synchronize(), 1),
    ],
)
def test_what_makes_the_host_wait(action, count):
    assert syncs_of(lambda: action(ones(3))) == count


def test_an_event_is_waited_for_once():
    start, end = torch.hpu.Event(enable_timing=True), torch.hpu.Event(enable_timing=True)
    assert syncs_of(lambda: (start.record(), end.record())) == 0
    assert [syncs_of(lambda: start.elapsed_time(end)) for _ in range(2)] == [1, 0]


def test_metrics_count_compilations_and_fallbacks():
    with metric_localcontext("graph_compilation") as graphs, metric_localcontext("cpu_fallback") as fallbacks:
        for size in (101, 102, 101):
            torch.ones(size).to("hpu").cos()
            htorch.core.mark_step()
        torch.ones(2).double().to("hpu").sin()
    assert dict(graphs.stats())["TotalNumber"] == 2
    assert dict(fallbacks.stats()) == {"TotalNumber": 1, "FallbackOps": {"sin": 1}}
    assert metric_global("recipe_cache") is None
    with pytest.raises(MetricNotFound), metric_localcontext("speed"):
        pass


def test_the_device_has_its_own_generator():
    torch.manual_seed(1)
    host_state, device_state = torch.get_rng_state(), torch.hpu.random.get_rng_state()
    drawn = torch.rand(8, device="hpu").cpu()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(drawn, torch.rand(8))
    assert not torch.equal(drawn, torch.rand(8, device="hpu").cpu())
    torch.hpu.random.set_rng_state(device_state)
    assert torch.equal(drawn, torch.rand(8, device="hpu").cpu())


@pytest.mark.parametrize(
    ("action", "dtype"),
    [
        (lambda wide, narrow: wide @ wide, BF16),
        (lambda wide, narrow: wide * wide, BF16),
        (lambda wide, narrow: wide.softmax(0), BF16),
        (lambda wide, narrow: wide.mean(), BF16),
        (lambda wide, narrow: nn.functional.layer_norm(wide, [2], wide[0]), BF16),
        (lambda wide, narrow: narrow / 2, FP32),
        (lambda wide, narrow: narrow.exp(), FP32),
        (lambda wide, narrow: nn.functional.embedding(wide.long(), narrow), FP32),
        (lambda wide, narrow: narrow + wide.sum(), FP32),
        (lambda wide, narrow: narrow.sum(), BF16),
        (lambda wide, narrow: nn.functional.gelu(wide), FP32),
    ],
)
def test_autocast_follows_gaudis_lists(action, dtype):
    with torch.autocast("hpu", BF16):
        assert action(ones(2, 2), ones(2, 2, dtype=BF16)).dtype == dtype


def test_only_lazy_mode_keeps_ties_and_narrows_int64():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = model[1].weight = model[0].weight
    model.to("hpu")
    assert model[0].weight is not before
    assert (model[0].weight is model[1].weight) == LAZY
    assert torch.tensor([2**32 + 5]).to("hpu").item() == (5 if LAZY else 2**32 + 5)


def test_memory_follows_live_tensors():
    before = torch.hpu.memory_allocated()
    tensor = ones(1000)
    assert torch.hpu.memory_allocated() - before == 4000
    del tensor
    assert torch.hpu.memory_stats()["InUse"] == before


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_on_packed_sequences(kind):
    torch.manual_seed(0)
    layer, inputs = kind(3, 4), torch.randn(5, 2, 3)

    def run(device):
        moved = copy.deepcopy(layer).to(device)
        output = moved(nn.utils.rnn.pack_padded_sequence(inputs.to(device), [5, 2]))[0].data
        return [each.cpu() for each in (output, *torch.autograd.grad(output.sum(), list(moved.parameters())))]

    torch.testing.assert_close(run("hpu"), run("cpu"))


def test_a_saved_state_dict_loads_whole(tmp_path):
    state = nn.BatchNorm1d(2).to("hpu").state_dict()
    torch.save({"model": state}, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=False)["model"]
    assert loaded._metadata == state._metadata
    assert loaded["weight"].is_cpu == LAZY


def test_a_resized_storage_frees_the_memory_of_all_its_views():
    whole = ones(256)
    view, before = whole[128:], torch.hpu.memory_allocated()
    whole.untyped_storage().resize_(0)
    assert (torch.hpu.memory_allocated(), view.untyped_storage().size()) == (before - 1024, 0)
    with pytest.raises(RuntimeError, match="freed memory"):
        view.sum()
    whole.untyped_storage().resize_(1024)
    assert view.cpu().isnan().all()
    whole.fill_(2)
    assert view.sum().item() == 256

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.tasks import token_loss
from tests.train.runs import MINI_LLAMA, build, compute, opened
from tests.train.small_models import save_model


class Logits(TorchDispatchMode):
    """Notes the most tokens whose logits were in one tensor."""

    most = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if operation is torch.ops.aten._log_softmax.default:
            self.most = max(self.most, len(result))
        return result


@pytest.mark.parametrize("kind", ["built-in", "llama", "gpt2", "cohere"])
def test_the_loss_holds_few_logits_at_once_and_is_the_same(tmp_path, monkeypatch, kind):
    if kind != "built-in":
        save_model(tmp_path, kind, **{"intermediate_size": 32} if kind == "cohere" else {})
    learner = opened(*build(tmp_path, MINI_LLAMA if kind == "built-in" else 'name = "base"'))
    draw, learner.micro_batches.size = Draw(b"", b"", 1), 3
    learner.objective.prepare_to_train()
    loss, whole = learner.held_out_loss(), learner.gradients_on(draw, range(3))
    monkeypatch.setattr(token_loss, "LOGITS_AT_ONCE", 20 * 256)

    with Logits() as seen:
        torch.testing.assert_close(learner.gradients_on(draw, range(3)), whole)

    assert learner.held_out_loss() == pytest.approx(loss)
    assert seen.most == (96 if kind == "cohere" else 20)  # that model scales what its head gives


def test_compiled_layers_share_one_graph_and_give_the_same_loss(tmp_path, monkeypatch):
    run = build(tmp_path, MINI_LLAMA.replace("layers = 1", "layers = 3") + "\nkv_heads = 2")
    compiled, graphs, compile = opened(*run), [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda forward: compile(forward, backend=backend, fullgraph=True))
    monkeypatch.setattr(torch._dynamo.config, "suppress_errors", False)
    compiled.engine.compile()
    torch._dynamo.config.suppress_errors = False
    assert compute(compiled, look_ahead=True).loss == pytest.approx(compute(opened(*run)).loss)
    compiled.use_less_memory(), compute(compiled, 2, look_ahead=True)
    assert 1 <= len(graphs) <= 2  # for one sample, and for any other number

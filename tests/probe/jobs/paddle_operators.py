"""Bad values for Paddle's guarded operators, and healthy code that looks like them."""

import zlib  # noqa: F401 (before paddle 2.6, which exports zlib symbols of its own)

import cases
import paddle
import paddle.nn.functional as F
from paddle import to_tensor


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.word_embeddings = paddle.nn.Embedding(4, 2, padding_idx=0)
        self.head = paddle.nn.Linear(2, 5)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.word_embeddings(ids)), labels)


def bad_token_at_step_3():
    model = Model()
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    for token in (1, 2, 4):  # with a padding_idx, the CPU kernel takes 4 without a word
        model(to_tensor([[1, token]]), to_tensor([[1, -100]])).backward()
        optimizer.step()


def bad_label():
    Model()(to_tensor([[1, 2]]), to_tensor([[1, 5]]))


def bad_nll_label():
    F.nll_loss(paddle.ones([2, 3]), to_tensor([0, 3]))


def bad_gather():
    paddle.gather(paddle.ones([3, 2]), to_tensor([3]))


def bad_take_along_axis():
    paddle.take_along_axis(paddle.ones([1, 2]), to_tensor([[2]]), 1)


def bad_sampling():
    paddle.multinomial(to_tensor([[0.5, float("nan")]]))


def fine_ignore_index_and_soft_labels():
    F.cross_entropy(paddle.ones([2, 3]), to_tensor([0, -1]), ignore_index=-1)
    F.cross_entropy(paddle.ones([2, 3]), paddle.ones([2, 3]) / 3, soft_label=True)


def fine_sampling_and_gather():
    paddle.index_sample(paddle.ones([1, 2]), paddle.multinomial(to_tensor([[0.5, 0.5]])))


cases.run(globals())

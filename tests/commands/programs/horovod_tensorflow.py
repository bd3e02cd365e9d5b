"""Every part of `horovod.tensorflow`, on three ranks. The expected values come from NumPy."""

import contextlib
import sys

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose

# With one thread, an op that waits keeps all others from running.
tf.config.threading.set_inter_op_parallelism_threads(int(sys.argv[1]))
ends = hvd.ProcessSet([0, 2])
hvd.init(process_sets=[ends])
rank, RANKS = hvd.rank(), range(3)


def rows(rank):
    return np.float32(np.arange(8).reshape(4, 2) * (rank + 1) - 3)


def check(got, expected, tolerance=1e-5):
    for one, other in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        assert_allclose(tf.convert_to_tensor(one), other, tolerance, tolerance)


def in_both_modes(function, expected):
    for call in (function, tf.function(function)):
        check(call(tf.constant(rows(rank))), expected)


total, splits = sum(map(rows, RANKS)), [2, 0, 2]
own_share = np.array_split(total, 3)[rank]


def collectives(x):
    return (
        hvd.allreduce(x),
        hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25),
        hvd.allreduce(x[0, 1], op=hvd.Max),
        hvd.allreduce(tf.constant(rank), op=hvd.Sum),
        hvd.allreduce(x + 2**-12, compression=hvd.Compression.fp16, op=hvd.Min) * 2**12,
        hvd.allgather(x[:rank]),
        hvd.broadcast(x > 0, 1),
        hvd.alltoall(x, splits),
        hvd.reducescatter(x, op=hvd.Sum),
        hvd.grouped_allreduce([x, x[0]], op=hvd.Sum),
        hvd.grouped_allgather([x[0], x[1]]),
        hvd.grouped_reducescatter([x, 2 * x]),
        hvd.allreduce(tf.IndexedSlices(x[:1], tf.constant([rank % 2]), tf.constant([2, 2]))),
        hvd.rank_op() + 10 * hvd.size_op(ends.process_set_id),
    )


in_both_modes(
    collectives,
    (
        total / 3,
        total / 2,
        0,
        3,
        np.float32(np.float16(rows(0) + 2**-12)) * 2**12,
        np.concatenate([rows(r)[:r] for r in RANKS]),
        rows(1) > 0,
        np.concatenate([np.split(rows(r), [2, 2])[rank] for r in RANKS]),
        np.full(3, splits[rank]),
        own_share,
        (total, total[0]),
        [np.concatenate([rows(r)[index] for r in RANKS]) for index in (0, 1)],
        (own_share / 3, own_share * 2 / 3),
        np.stack([rows(0)[0] + rows(2)[0], rows(1)[0]]) / 3,
        rank + 20,
    ),
)


def gradients(x):
    """Each rank weighs its results by its rank plus one, which is 2 on average."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        results = [
            hvd.allreduce(x, op=hvd.Sum),
            hvd.allgather(x[: rank + 1]),
            hvd.broadcast(x, 2),
            hvd.alltoall(x, splits)[0],
            hvd.reducescatter(x),
        ]
        losses = [tf.reduce_sum(result) * (rank + 1) for result in results]
    return [tape.gradient(loss, x) for loss in losses]


by_row = [[6] * 4, [2 * (row <= rank) for row in range(4)], [2 * (rank == 2)] * 4]
by_row += [[1, 1, 3, 3], [1, 1, 2, 3]]
in_both_modes(gradients, [np.outer(weights, [1, 1]) for weights in by_row])

if ends.included():
    in_both_modes(
        lambda x: (hvd.allreduce(x, process_set=ends), hvd.broadcast(x, 2, process_set=ends)),
        ((rows(0) + rows(2)) / 2, rows(2)),
    )


@tf.function
def in_any_order(x):
    """Each rank traces the chains in another order, and rank 0 has a call that nothing uses."""
    results = {}
    if rank == 0:
        hvd.allreduce(x, name="unused")
    for name in "abcabc"[rank : rank + 3]:
        first = hvd.allreduce(x * ord(name), name=name, op=hvd.Sum)
        results[name] = hvd.allreduce(first * (rank + 1), name=f"after_{name}")
    return results


for _ in range(3):
    check(in_any_order(rows(rank)), {name: total * ord(name) * 2 for name in "abc"})


@tf.function
def with_other_dependencies(x):
    """The broadcast can start at once on all ranks but its root."""
    second = hvd.allreduce(hvd.allreduce(x, name="first"), name="second")
    return second, hvd.broadcast(second if rank == 0 else x, 0, name="third")


check(with_other_dependencies(rows(rank)), [total / 3] * 2)

add_up = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))


@tf.function
def nested(x, count):
    twice = add_up(x), add_up(2 * x)
    add_up(x)  # TensorFlow prunes the ops that only this result needs
    for _ in tf.range(count):
        x = hvd.allreduce(x, op=hvd.Sum, name="in_loop")
    if count > 1:
        x = hvd.allreduce(x, op=hvd.Sum, name="in_branch")
    return twice, x


check(nested(rows(rank), tf.constant(2)), (total, 2 * total, 9 * total))
leaf = tf.constant(rows(rank))
with tf.GradientTape() as outer:
    outer.watch(leaf)
    loss = tf.reduce_sum(add_up(leaf)) * (rank + 1)
check(outer.gradient(loss, leaf), np.full((4, 2), 6))


def train(wrap, **options):
    weight, table = tf.Variable([rank + 1.0, 0.5]), tf.Variable(rows(rank))
    unused, optimizer = tf.Variable(0.0), tf.keras.optimizers.SGD(0.01, momentum=0.5)

    @wrap
    def step(is_first):
        if is_first:
            hvd.broadcast_variables([weight, table], root_rank=1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((rows(rank) * weight) ** 2) + tf.reduce_sum(
                tf.gather(table, [rank])
            )
        tape = hvd.DistributedGradientTape(tape, **options)
        of_weight, of_table, none = tape.gradient(loss, [weight, table, unused])
        assert none is None
        assert isinstance(of_table, tf.IndexedSlices) != options.get("sparse_as_dense", False)
        optimizer.apply_gradients([(of_weight, weight)])
        hvd.broadcast_variables(optimizer.variables(), root_rank=0)
        return of_table

    for index in range(2):
        check(step(index == 0), np.outer([1, 1, 1, 0], [1, 1]) / 3)
    expected, velocity = np.array([2, 0.5]), 0
    for _ in range(2):
        velocity = (
            velocity / 2 - 0.01 * sum(2 * (rows(r) ** 2).sum(0) * expected for r in RANKS) / 3
        )
        expected = expected + velocity
    check((weight, table), (expected, rows(1)), 2e-3 if "compression" in options else 1e-5)


train(lambda function: function, sparse_as_dense=True)
train(tf.function, gradient_predivide_factor=4)
train(tf.function, compression=hvd.Compression.fp16)

v1 = tf.compat.v1
with tf.Graph().as_default():
    fed, weight = v1.placeholder(tf.float32, [None, 2]), v1.Variable([rank + 1.0, 0.5])
    descent = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1))
    step = descent.minimize(tf.reduce_sum(fed * weight))
    means = {name: hvd.allreduce(fed * ord(name), name=name) for name in "abcabc"[rank : rank + 3]}
    hvd.allreduce(fed, name="never_fetched")
    config = v1.ConfigProto(inter_op_parallelism_threads=int(sys.argv[1]))
    hooks = [hvd.BroadcastGlobalVariablesHook(1)]
    with v1.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
        for _ in range(2):
            got = session.run([step, means], {fed: rows(rank)})[1]
        got["weight"] = session.run(weight)
expected = {name: total * ord(name) / 3 for name in "abc"}
check(got, expected | {"weight": [2, 0.5] - 0.2 * total.sum(0) / 3})

assert hvd.broadcast_object({"epoch": 7} if rank == 1 else None, 1) == {"epoch": 7}
assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]

layer = hvd.SyncBatchNormalization(epsilon=1e-3)
batch = np.concatenate([rows(r) for r in RANKS])
normal = (rows(rank) - batch.mean(0)) / np.sqrt(batch.var(0) + 1e-3)
in_both_modes(lambda x: layer(x, training=True), normal)

# The loss is x * w, so the mean gradient is the mean of x. The rate warms up from 0.2 to 0.3.
model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1, use_bias=False)])
model.set_weights([np.float32([[rank]])])
optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(0.3))
model.compile(optimizer, lambda _, output: output)
callbacks = [
    hvd_keras.callbacks.BroadcastGlobalVariablesCallback(2),
    hvd_keras.callbacks.MetricAverageCallback(),
    hvd_keras.callbacks.LearningRateWarmupCallback(0.3, warmup_epochs=2),
]
inputs = np.float32([[rank + 1]])
history = model.fit(inputs, inputs, epochs=2, callbacks=callbacks, verbose=0).history
check((model.get_weights(), history["loss"]), (1, (0 + 2 + 6) / 3, 2 * 1.6))
model.compile(optimizer, "mse")
model.save(f"{rank}.keras")
model = hvd_keras.load_model(f"{rank}.keras")
model.fit(inputs, 0 * inputs, verbose=0)
check(model.get_weights(), 1 - 0.3 * 2 * (1 + 4 + 9) / 3)


# All ranks skip the step in which one overflows. The next has half the scale, and one sum.
def scale_the_loss(wrap):
    inner = hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)
    assert inner.process_set is hvd.global_process_set
    scaling, weight = tf.keras.optimizers.LossScaleOptimizer(inner, 4.0), tf.keras.Variable(0.0)
    apply = wrap(lambda gradient: scaling.apply([gradient], [weight]))
    for gradient in (np.inf if rank == 1 else 1.0, rank + 1.0):
        apply(tf.constant(gradient))
    check(weight, -6 / 2)


scale_the_loss(lambda function: function)
scale_the_loss(tf.function)


def in_a_session(call):
    with tf.Graph().as_default():
        call()


for call, error, words in [
    *(
        (lambda use=use: in_a_session(use), NotImplementedError, f"Keras {what} in a session")
        for what, use in {
            "optimizers": lambda: hvd_keras.DistributedOptimizer(optimizer),
            "callbacks": lambda: callbacks[0].set_model(model),
            "collectives": lambda: hvd_keras.allreduce(1.0),
        }.items()
    ),
    (lambda: hvd.allreduce(tf.ones(rank + 1)), tf.errors.FailedPreconditionError, "shape [3]"),
    (tf.function(lambda: hvd.broadcast(leaf, rank)), tf.errors.OpError, "from rank 2"),
    (lambda: hvd.allreduce([True]), tf.errors.InvalidArgumentError, "type bool"),
    (tf.function(lambda: hvd.allreduce(leaf), jit_compile=True), Exception, "no ops for XLA"),
    (tf.function(lambda: hvd.broadcast_object(1)), RuntimeError, "Python objects"),
    (lambda: hvd.elastic, NotImplementedError, "no horovod.tensorflow.elastic"),
]:
    try:
        call()
    except error as caught:
        assert words in str(caught), caught
    else:
        raise AssertionError(words)


@tf.function
def may_differ(count):
    return hvd.allreduce(leaf, name="before"), hvd.allreduce(tf.ones(count), name="differs")


with contextlib.suppress(tf.errors.OpError):
    may_differ(tf.constant(rank))
    raise AssertionError("the shapes differ")
check(may_differ(tf.constant(2)), (total / 3, np.ones(2)))

sums = [float(hvd.allreduce(3.0)) for _ in range(3 - rank)]
assert (sums, int(tf.function(hvd.join)())) == ([3, 2, 1][: 3 - rank], 0)
print("checked")

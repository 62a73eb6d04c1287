"""An Estimator's graph takes its seed from its `RunConfig`, or from a call inside its own functions."""

import pytest
from harness import assert_findings, cases, fix, write

START = """import os
import tensorflow as tf
os.environ["TF_DETERMINISTIC_OPS"] = "1"
def read():
    return tf.data.TFRecordDataset("train.rec")
def build(features, labels, mode):
    return tf.estimator.EstimatorSpec(mode, loss=tf.nn.dropout(features, 0.5))
"""
PROGRAMS = """
--- a seed in the settings
config = tf.estimator.RunConfig(tf_random_seed=1)
tf.estimator.Estimator(build, config=config).train(read)
--- a seed in the graph
def seeded(features, labels, mode):
    tf.random.set_seed(1)
    return build(features, labels, mode)
tf.estimator.Estimator(seeded).train(read)
--- settings that cannot be read
tf.estimator.Estimator(build, config=settings.load()).train(read)
--- settings that are seeded later
config = tf.estimator.RunConfig().replace(tf_random_seed=1)
tf.estimator.Estimator(build, config=config).train(read)
--- no training
print(tf.estimator.Estimator(build, config=tf.estimator.RunConfig()).evaluate(read))
--- no draw
tf.estimator.Estimator(lambda features: features).train(read)
--- no settings
tf.estimator.Estimator(build).train(read)  # finding: unseeded-generator
--- a global seed does not reach the graph
tf.random.set_seed(1)
config = tf.estimator.RunConfig("out")  # finding: unseeded-generator
estimator = tf.estimator.Estimator(model_fn=build, config=config)
tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(read), tf.estimator.EvalSpec(read))
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_findings(tmp_path, program):
    assert_findings(tmp_path, START + program)


@pytest.mark.parametrize(
    ("given", "fixed"),
    [
        ("build", "build, config=tf.estimator.RunConfig(tf_random_seed=SEED)"),
        ("build, config=tf.estimator.RunConfig('a')", "build, config=tf.estimator.RunConfig('a', tf_random_seed=SEED)"),
    ],
)
def test_the_fix_seeds_the_settings(tmp_path, given, fixed):
    line = "tf.estimator.Estimator({}).train(read)"
    write(tmp_path, START + line.format(given) + "\n")
    assert sorted(fix(tmp_path)) == sorted(["-" + line.format(given), "+SEED = 42", "+" + line.format(fixed)])


@pytest.mark.parametrize("sloppy", [False, True])
def test_files_that_are_read_as_they_come(tmp_path, sloppy):
    line = f"mix = tf.data.experimental.parallel_interleave(tf.data.TFRecordDataset, 4, sloppy={sloppy})"
    assert_findings(
        tmp_path, f"import tensorflow as tf\n{line}{'  # finding: completion-order' * sloppy}\nprint(mix)\n"
    )


@pytest.mark.parametrize("given", ["", "main"])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_tf_app_runs_main(tmp_path, given, is_seeded):
    program = f"""
        import random
        import tensorflow as tf
        def main(_):
            {"random.seed(0)" * is_seeded}
            print(random.random()){"  # finding: unseeded-rng" * (not is_seeded)}
        if __name__ == "__main__":
            tf.app.run({given})
    """
    assert_findings(tmp_path, program)

"""Draws and kernels that cannot change a result, each beside a near twin that can. Also TensorFlow 1 with no pin."""

import json

import pytest
from harness import assert_findings, cases, d9mlint, fix, write

TORCH = """import torch
import torch.nn.functional as F
torch.manual_seed(0)
weight = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
"""
MODE = "torch.use_deterministic_algorithms(True)\n"
GRADIENTS = """
--- a constant
basis = torch.eye(4, device="cuda")
images = basis.reshape(1, 1, 4, 4) * 2
(F.interpolate(images, size=4, mode="bicubic") * weight).sum().backward()
--- a detached tensor
(F.adaptive_max_pool2d(weight.detach(), 2) * weight.sum()).sum().backward()
--- a constant that asks for a gradient
images = torch.ones(1, 1, 4, 4, device="cuda")
images.requires_grad_()
F.interpolate(images, size=8, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- a buffer that is filled with activations
images = torch.zeros(1, 1, 4, 4, device="cuda")
images[:] = weight
F.interpolate(images, size=8, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- a state that a loop updates
state = torch.zeros(1, 1, 4, 4, device="cuda")
for step in range(3):
    state = F.interpolate(state, size=4, mode="bicubic") + weight  # finding: nondeterministic-op
state.sum().backward()
--- a constant image under a learnt grid
F.grid_sample(torch.ones(1, 1, 4, 4).cuda(), weight[..., :2]).sum().backward()  # finding: nondeterministic-op
"""
BATCHES = """
--- rows of an array
def epoch(points):
    return points.view(-1, 4).index_select(0, torch.arange(2))
(epoch(torch.from_numpy(array).cuda() / 255) * weight).sum().backward()
--- a loader's images
for images, labels in torch.utils.data.DataLoader(examples):
    images = images.cuda()
    (F.interpolate(images, size=4, mode="bicubic") * weight).sum().backward()
--- images under attack
for images, labels in torch.utils.data.DataLoader(examples):
    images.requires_grad = True
    F.interpolate(images, size=4, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- images in a Variable that asks for a gradient
images = torch.autograd.Variable(torch.from_numpy(array), requires_grad=True)
F.interpolate(images, size=4, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- images with a learnt patch
images = torch.from_numpy(array).cuda()
images[0] = weight
F.interpolate(images, size=4, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- images that are shifted in place
images = torch.from_numpy(array).cuda()
images.add_(weight)
F.interpolate(images, size=4, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- images that are scaled by something unknown
images = torch.from_numpy(array).cuda() * scale
F.interpolate(images, size=4, mode="bicubic").sum().backward()  # finding: nondeterministic-op
--- only the first pass gets the images
for x, labels in torch.utils.data.DataLoader(examples):
    for stage in range(3):
        x = F.interpolate(x, size=4, mode="bicubic") + weight  # finding: nondeterministic-op
    x.sum().backward()
--- one function for images and for features
def shrink(x):
    return F.interpolate(x, size=4, mode="bicubic")  # finding: nondeterministic-op
shrink(shrink(torch.from_numpy(array).cuda()) * weight).sum().backward()
"""
UNREACHED = """
--- bytes that are padded and scaled
frames = torch.as_tensor(array, device="cuda").float()
frames = F.pad(frames, [size] * 4, "replicate").clamp(0, 255).div(255)
(F.grid_sample(frames, torch.rand(1, 4, 4, 2)) * weight).sum().backward()
--- a grid that is computed from constants and noise
def shift(frames, pad):
    line = torch.linspace(-1, 1, 4)[:4].unsqueeze(0).repeat(4, 1)
    offset = torch.randint(0, 3, size=(1, 2))
    offset *= 2.0 / pad
    return F.grid_sample(frames, torch.stack([line, line.transpose(0, 1)], dim=2) + offset)
(shift(torch.from_numpy(array), int(input())) * weight).sum().backward()
--- data that meets a weight on the way
frames = torch.as_tensor(array, device="cuda").mul(weight)
F.grid_sample(frames, torch.rand(1, 4, 4, 2)).sum().backward()  # finding: nondeterministic-op
--- an op that runs only out of training
class Head(torch.nn.Module):
    def forward(self, x):
        if not self.training:
            return F.adaptive_max_pool2d(x, 3)
        return F.adaptive_avg_pool2d(x, 3) if self.training else x  # finding: nondeterministic-op
Head()(weight).sum().backward()
--- a spare method of the program's own model
from nets.head import Head
Head()(weight).sum().backward()
# file: nets/__init__.py
# file: nets/head.py
import torch.nn.functional as F
from torch import nn
class Head(nn.Module):
    def forward(self, x):
        return x
    def spare(self, x):
        return F.adaptive_max_pool2d(x, 3)
    def decode(self, x):
        return F.adaptive_max_pool2d(x, 3)  # finding: nondeterministic-op
def run(head, x):
    return head.decode(x)
"""
INDICES = [
    ("labels.view(-1, 1).long()", False),
    ("scores.argmax(1, keepdim=True)", False),
    ("noise.argsort(1)[:, :kept].unsqueeze(-1).repeat(1, 1, width)", False),
    ("scores.topk(2).indices", False),
    ("labels.unsqueeze(1).expand(-1, 4)", True),
    ("noise.argsort(1).repeat(1, 2)", True),
    ("neighbours", True),
]
OUTPUTS = """
--- the file's name does not decide
# file: speed.py
import time, numpy as np
start = time.time()
sample = np.random.rand(9)  # finding: unseeded-rng
print("took {} for {}".format(time.time() - start, sample.mean()))
--- only times come out
import time, numpy as np
times = []
for size in (9, 99):
    x = np.random.rand(size, size)
    start = time.perf_counter()
    y = np.sort(x)
    times.append(time.perf_counter() - start)
    print(size, y.shape)
mean = np.mean(times)
print(f"{mean * 1000:.1f} ms")
--- a benchmark that saves its model
# file: benchmark.py
import time, torch
torch.manual_seed(0)
net, start = torch.nn.Conv2d(1, 1, 1).cuda(), time.time()  # finding: determinism-off
net(torch.ones(1)).backward()
torch.save(net.state_dict(), "net.pt")
print(time.time() - start)
--- training shows its loss and time, and so does a benchmark
# file: train.py
import time, torch
torch.manual_seed(0)
net, start = torch.nn.Conv2d(1, 1, 1).cuda(), time.time()  # finding: determinism-off
for step in range(9):
    cost = net(torch.ones(1))
    cost.backward()
    print(cost.item(), time.time() - start)
# file: throughput.py
import time, torch
torch.manual_seed(0)
net, start = torch.nn.Conv2d(1, 1, 1).cuda(), time.time()
for step in range(9):
    cost = net(torch.ones(1))
    cost.backward()
    print(cost.item(), time.time() - start)
--- a self-test shows shapes
import numpy as np, cv2
def shrink(image):
    return cv2.resize(image, (4, 4))
if __name__ == "__main__":
    image = np.random.randint(255, size=(9, 9)).astype("uint8")
    print("out:", shrink(image).shape)
--- a self-test asserts a shape
import numpy as np, cv2
if __name__ == "__main__":
    small = cv2.resize(np.random.uniform(0, 1, (9, 9)), (4, 4))
    assert small.shape == (4, 4)
--- a model's self-test shows its layers and its size
import torch
class Net(torch.nn.Module):
    def __init__(self):
        self.layer = torch.nn.Linear(1, 1)
if __name__ == "__main__":
    net = Net()
    count = sum(p.numel() for p in net.parameters())
    print(net, f"{count / 1e6}M")
--- a benchmark that reads the GPU's clock
# file: bench.py
import torch
x, start, end = torch.randn(9, device="cuda"), torch.cuda.Event(True), torch.cuda.Event(True)
torch.nn.Conv2d(1, 1, 1)(x).backward()
print(start.elapsed_time(end))
--- timed programs whose draws show in other ways
# file: speed.py
import time, numpy as np, zoo
answer = zoo.solve(np.random.rand(9))  # finding: unseeded-rng
print(answer, time.time())
# file: coin.py
import time, random
if random.random() < 0.5:  # finding: unseeded-rng
    print("heads")
print(time.time())
# file: count.py
import time, numpy as np
x = np.random.rand(9)  # finding: unseeded-rng
high = x[x > 0.5]
print(len(high), time.time())
--- a self-test whose function saves
import numpy as np
def shrink(image):
    np.save("small.npy", image[::2])
    return image[::2]
if __name__ == "__main__":
    print(shrink(np.random.rand(9, 9)).shape)  # finding: unseeded-rng
--- a shape that depends on the noise
import numpy as np
if __name__ == "__main__":
    keep = np.random.rand(9) < 0.5  # finding: unseeded-rng
    print(np.arange(9)[keep].shape)
--- the number of a window, and of a class
import random, visdom, numpy as np
class View:
    def __init__(self):
        self.display_id = random.randint(1, 999)
        self.class_id = np.random.randint(9)  # finding: unseeded-rng
    def show(self, images):
        visdom.Visdom().image(images[self.class_id], win=self.display_id + 1)
View().show([])
--- dropout that is always on
import torch
print(torch.nn.functional.dropout(torch.ones(9), training=False))
print(torch.nn.functional.dropout(torch.ones(9), 0.1))  # finding: unseeded-rng
"""
PROBE = """import torchvision, transformers
body = BODYMARK
head = torch.nn.Linear(4, 2).cuda()
with torch.SCOPE():
    features = body(images)
head(features).sum().backward()
"""
BODIES = [
    "torch.nn.Conv2d(1, 4, 3)",
    "torch.nn.Sequential(*list(torchvision.models.resnet18(weights='DEFAULT').children())[:-1])",
    "transformers.AutoModel.from_pretrained('encoder')",
]
THAWED = """
--- it is tuned later
body = torch.nn.Conv2d(1, 4, 3)  # finding: determinism-off
for tune in (False, True):
    with torch.no_grad():
        target = body(images)
    (body(images) - target).sum().backward()
--- a part of it is trained
import torchvision
body = torchvision.models.resnet18(weights="DEFAULT")  # finding: determinism-off
torch.nn.Linear(4, 2)(body.conv1(images)).sum().backward()
with torch.no_grad():
    print(body(images))
--- it is trained through `forward`
body = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3))  # finding: determinism-off
torch.nn.Linear(4, 2)(body.forward(images)).sum().backward()
with torch.no_grad():
    print(body(images))
--- the training is out of sight
body = torch.nn.Conv2d(1, 4, 3)  # finding: determinism-off
plugin.loss().backward()
with torch.no_grad():
    print(body(images))
--- cuDNN picks the forward kernel by timing
torch.backends.cudnn.benchmark = True  # finding: determinism-off
body, head = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(4, 2)
with torch.no_grad():
    features = body(images)
head(features).sum().backward()
"""
UNREAD = """
--- a local that nothing reads
def main():
    spare = np.random.rand(3)
--- a global that another module may read
def main():
    global spare
    spare = np.random.rand(3)  # finding: unseeded-rng
--- a local that goes into a template
def main():
    spare = np.random.rand(3)  # finding: unseeded-rng
    print("{spare}".format(**locals()))
--- a trial of a model
def main():
    net = zoo.load()
    net.summary()
    scores = net(np.random.rand(1, 3))
--- a trial whose result is shown
def main():
    net = zoo.load()
    net.summary()
    scores = net(np.random.rand(1, 3))  # finding: unseeded-rng
    print(scores)
--- a dummy that only traces a model
def main():
    dummy_input = np.random.rand(1, 3)
    zoo.trace(zoo.load(), (dummy_input,))
    print(zoo.load()(dummy_input).shape)
--- a dummy that is trained on
def main():
    dummy_data = np.random.rand(9, 3)  # finding: unseeded-rng
    print(zoo.load()(dummy_data).mean())
--- a call of something that may keep its argument
def main():
    sink = zoo.load()
    status = sink(np.random.rand(1, 3))  # finding: unseeded-rng
--- weights that a converter replaces
def main():
    net = keras.Sequential([keras.layers.Dense(2)])
    for layer, arrays in zip(net.layers, zoo.load()):
        layer.set_weights(arrays)
    net.save("net.keras")
--- weights that nothing replaces
def main():
    net = keras.Sequential([keras.layers.Dense(2)])  # finding: unseeded-rng
    net.save("net.keras")
"""
COPIES = """
--- each item has its own place
def store(bank, index, rows):
    bank.index_copy_(0, index, rows)
store(torch.zeros(4, 4), torch.arange(4), torch.ones(4, 4))
--- the places are drawn
index = torch.randint(4, (4,))
torch.zeros(4, 4).index_copy_(0, index, torch.eye(4))  # finding: determinism-off
"""
TIMED = """import time
import numpy as np
def NAME():
    x = np.random.rand(9, 9)MARK
    start = time.perf_counter()
    error = np.linalg.inv(x).sum()
    print(SHOWN)
if __name__ == "__main__":
    NAME()
"""
RETRY = """import random, time
def read(paths, index):
    while True:
        try:
            return open(paths[index]).read()
        except OSError:
            index = random.randrange(len(paths))MARK
            PAUSE
print(read(["a", "b"], 0))
"""
SCRATCH = """import numpy as np
def doubled(x):
    x = x.copy()
    for i in range(len(x)):
        x[i] *= 2
    return x
x = np.random.rand(3)
z = doubled(x)
"""
PLACEHOLDER = """import random
def play():
    action = random.random()MARK
    while True:
        FIRST
        action, done = map(int, input())
        print(action)
play()
"""
OLD = """import tensorflow as tf
noise = tf.random_uniform([2])
print(tf.Session().run(noise))
"""
NEW = "# file: new.py\nimport tensorflow as tf\ntf.random.set_seed(0)\n"


@pytest.mark.parametrize("program", **cases(GRADIENTS))
def test_a_backward_kernel_needs_an_input_with_a_gradient(tmp_path, program):
    assert_findings(tmp_path, TORCH + MODE + program)


@pytest.mark.parametrize("program", **cases(BATCHES))
def test_loaded_data_has_no_gradient(tmp_path, program):
    assert_findings(tmp_path, TORCH + MODE * ("bicubic" in program) + program)


@pytest.mark.parametrize("program", **cases(UNREACHED))
def test_an_op_that_no_gradient_reaches(tmp_path, program):
    assert_findings(tmp_path, TORCH + MODE + program)


@pytest.mark.parametrize(("index", "is_found"), INDICES)
def test_a_gather_varies_only_where_an_index_may_repeat(tmp_path, index, is_found):
    line = "torch.gather(weight, dim=1, index=index).sum().backward()" + "  # finding: determinism-off" * is_found
    assert_findings(tmp_path, f"{TORCH}index = {index}\n{line}\n")


@pytest.mark.parametrize("program", **cases(OUTPUTS))
def test_what_a_program_shows_and_saves_decides(tmp_path, program):
    assert_findings(tmp_path, program)


def test_rows_of_a_parameter_have_a_gradient(tmp_path):
    program = "weight.index_select(0, rows).sum().backward()  # finding: determinism-off\n"
    assert_findings(tmp_path, TORCH + program)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("scope", "is_found"), [("no_grad", False), ("enable_grad", True)])
def test_a_frozen_model_runs_no_backward_kernel(tmp_path, body, scope, is_found):
    program = PROBE.replace("BODY", body).replace("SCOPE", scope)
    assert_findings(tmp_path, TORCH + program.replace("MARK", "  # finding: determinism-off" * is_found))


@pytest.mark.parametrize("program", **cases(THAWED))
def test_no_grad_alone_does_not_freeze_a_model(tmp_path, program):
    assert_findings(tmp_path, TORCH + program)


@pytest.mark.parametrize("program", **cases(COPIES))
def test_a_copy_varies_only_where_an_index_may_repeat(tmp_path, program):
    assert_findings(tmp_path, TORCH + program)


@pytest.mark.parametrize(
    ("name", "shown", "is_found"),
    [("profile_inverse", "time.time() - start", False), ("profile_inverse", "error", True), ("main", "error", True)],
)
def test_a_script_that_only_measures_time(tmp_path, name, shown, is_found):
    program = TIMED.replace("NAME", name).replace("SHOWN", shown)
    assert_findings(tmp_path, program.replace("MARK", "  # finding: unseeded-rng" * is_found))


@pytest.mark.parametrize(("pause", "is_found"), [("time.sleep(1)", False), ("continue", True)])
def test_a_draw_after_a_passing_fault(tmp_path, pause, is_found):
    assert_findings(tmp_path, RETRY.replace("PAUSE", pause).replace("MARK", "  # finding: unseeded-rng" * is_found))


@pytest.mark.parametrize(
    ("rest", "is_found"),
    [
        ("x = np.ones(3)\nprint(x)", False),
        ("with open('a'):\n    x = 1\nprint(x)", False),
        ("z", True),
        ("x = x + 1\nprint(x)", True),
        ("if input():\n    x = 0\nprint(x)", True),
        ("def show():\n    print(x)\nshow()\nx = 0", True),
    ],
)
def test_a_notebook_uses_a_name_again(tmp_path, rest, is_found):
    cells = [{"cell_type": "code", "metadata": {}, "source": source} for source in (SCRATCH, rest)]
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    assert ("unseeded-rng" in d9mlint(tmp_path).out) == is_found


@pytest.mark.parametrize(
    ("program", "added"),
    [
        (OLD, ["+tf.compat.v1.set_random_seed(SEED)"]),
        (OLD + NEW, []),
        ("import tensorflow as tf\nprint(tf.random.uniform([2]))  # No tf.Session.\n", ["+tf.random.set_seed(SEED)"]),
    ],
)
def test_unpinned_tensorflow_1_gets_no_call_of_tensorflow_2(tmp_path, program, added):
    write(tmp_path, program)
    assert [line for line in fix(tmp_path) if "tf." in line] == added


@pytest.mark.parametrize(("first", "is_found"), [("print()", False), ("print(action)", True)])
def test_a_value_that_is_replaced_unread(tmp_path, first, is_found):
    program = PLACEHOLDER.replace("FIRST", first)
    assert_findings(tmp_path, program.replace("MARK", "  # finding: unseeded-rng" * is_found))


@pytest.mark.parametrize("program", **cases(UNREAD))
def test_a_value_that_nothing_reads(tmp_path, program):
    assert_findings(tmp_path, "import keras, zoo\nimport numpy as np\n" + program + "main()\n")


@pytest.mark.parametrize(
    ("listing", "is_found"),
    [
        ("glob(stem + '.*')[0]", False),
        ("glob(f'masks/{stem}.*')[0]", False),
        ("glob(stem + '.*')", True),
        ("glob('*' + stem + '.*')[0]", True),
        ("glob(stem + '*')[0]", True),
    ],
)
def test_a_pattern_that_leaves_only_the_extension_open(tmp_path, listing, is_found):
    line = f"data = numpy.load({listing})" + "  # finding: unsorted-listing" * is_found
    assert_findings(tmp_path, f"from glob import glob\nimport numpy\nstem = input()\n{line}\nprint(data)\n")


@pytest.mark.parametrize("loss", ["F.cross_entropy", "torch.nn.CrossEntropyLoss()"])
@pytest.mark.parametrize(("target", "is_found"), [("y.float()", False), ("y.softmax(1)", False), ("y.long()", True)])
def test_cross_entropy_against_probabilities(tmp_path, loss, target, is_found):
    line = f"{loss}(weight.view(1, 1, 4, 4), {target}).backward()" + "  # finding: nondeterministic-op" * is_found
    assert_findings(tmp_path, TORCH + MODE + line + "\n")


def test_a_summary_for_data_is_not_trusted_for_features(tmp_path):
    calls = "".join(f"    shrink(images, {size})\n" for size in range(60))
    program = f"""
def shrink(x, size):
    return F.interpolate(x, size=size, mode="bicubic")  # finding: nondeterministic-op
def main(images):
{calls}    shrink(weight, 4).sum().backward()
main(torch.from_numpy(array))
"""
    assert_findings(tmp_path, TORCH + MODE + program)

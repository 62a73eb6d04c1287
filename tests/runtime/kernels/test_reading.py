"""The verdict on real compiled code, and its cache."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime.kernels.building import HERE, needs_nvcc, needs_triton, nvcc

from d9m._kernels import cache, images, known, machine

ADDS = b"""
.version 8.0
.target sm_80
.visible .entry add(.param .u64 cell) { atom.global.add.f32 %f1, [%rd1], %f2; ret; }
.visible .entry talks_of_it(.param .u64 cell) { /* red.global.add.f32 */ ret; // atom.global.add.f32 }
}
"""


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    """By generation. For sm_75, the headers emulate more of the additions."""
    folder = tmp_path_factory.mktemp("ptx")
    source = HERE / "kernels.cu"
    return {each: nvcc("-ptx", f"-arch=sm_{each}", source, output=folder / f"{each}.ptx") for each in (75, 90)}


def assert_right(verdict, source):
    kernels = re.findall(r"\.entry (\w+)", source.read_text())
    assert len(kernels) >= 22
    assert verdict.gap is None
    assert sorted(verdict.suspects) == sorted(name for name in kernels if name.startswith("varies_"))


@needs_nvcc
@pytest.mark.parametrize("generation", [75, 90])
def test_ptx(ptx, generation):
    assert_right(images.of_image(ptx[generation].read_bytes()), ptx[generation])


@needs_nvcc
@needs_triton
@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (75, "-cubin -arch=sm_75"),
        (90, "-cubin -arch=sm_90 -rdc=true"),
        (90, "-fatbin -gencode=arch=compute_90,code=sm_120"),
    ],
    ids=["turing", "hopper-with-separate-functions", "blackwell-in-a-fat-binary"],
)
def test_machine_code(ptx, generation, options, tmp_path):
    image = nvcc(*options.split(), ptx[generation], output=tmp_path / "image").read_bytes()
    assert b".entry" not in image
    assert_right(images.of_image(image), ptx[generation])


@needs_nvcc
def test_without_a_disassembler_there_is_a_gap_and_it_is_not_cached(ptx, tmp_path, monkeypatch, verdicts):
    image = nvcc("-cubin", "-arch=sm_75", ptx[75], output=tmp_path / "image").read_bytes()
    monkeypatch.setattr(machine, "_copies", lambda name: [])
    assert "`nvdisasm` was not found" in images.of_image(image).gap
    assert images.of_image(image[:2000]).gap.startswith("the audit failed")
    assert not verdicts.exists()


@pytest.mark.parametrize(
    ("image", "why"),
    [
        (b"", "neither PTX"),
        (bytes(range(256)), "neither PTX"),
        (ADDS[:110], "cut short"),
        (b"\x7fELF\x02\x01" + bytes(12) + b"\xe0\x00", "AMD"),
        (b"\x50\xed\x55\xba" + bytes(40), "cuobjdump"),
    ],
)
def test_bad_code_is_a_gap_and_never_a_pass(image, why):
    assert why in images.of_image(image).gap


def test_comments_do_not_count():
    assert images.of_image(ADDS) == images.Verdict({"add": "`atom.global.add.f32`"})


@pytest.mark.parametrize(("last", "suspect"), [("mov.b32 %new, 1;", False), ("@%p mov.b32 %new, 1;", True)])
def test_a_register_that_is_reused_in_one_arm_forgets_its_sum(last, suspect):
    """Machine code reuses registers, as PyTorch's attention does for its lock."""
    text = f"""
        .version 8.0 .target sm_80 .entry arms() {{
            @%p bra OTHER; bra END;
            OTHER: ld.global.b32 %old, [%cell]; add.f32 %new, %old, %old; {last}
            atom.global.cas.b32 %old, [%cell], %old, %new;
            END: ret;
        }}
    """
    verdict = images.of_image(text.encode())
    assert (list(verdict.suspects), verdict.gap) == (["arms"] * suspect, None)


def test_a_cached_verdict_needs_no_reading(monkeypatch):
    first = images.of_image(ADDS)
    monkeypatch.setattr(images, "_read_image", None)
    assert images.of_image(ADDS) == first
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert images.of_image(ADDS).gap


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:20], lambda text: "[]", lambda text: json.dumps({**json.loads(text), "suspects": {}})],
    ids=["cut", "another-shape", "still-valid"],
)
def test_a_damaged_entry_is_replaced(verdicts, damage):
    first = images.of_image(ADDS)
    (entry,) = verdicts.glob("*/*")
    text = entry.read_text()
    entry.write_text(damage(text))
    assert images.of_image(ADDS) == first
    assert entry.read_text() == text


def test_a_cache_that_cannot_be_written_is_done_without(verdicts):
    verdicts.write_text("A file is in the way.")
    assert list(images.of_image(ADDS).suspects) == ["add"]


def test_a_reader_never_sees_half_of_a_write(verdicts):
    suspects = {f"kernel{index}": "evidence" for index in range(500)}
    cache.store(b"key", suspects)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: cache.store(b"key", suspects) or cache.load(b"key") == suspects, range(40)))
    assert len(list(verdicts.glob("*/*"))) == 1


@pytest.mark.parametrize(
    ("symbol", "spellings"),
    [
        ("plain_c", []),
        ("_Znonsense", []),
        ("_Z3addPff", ["add"]),
        ("_ZN3ops12_GLOBAL__N_13addIN3c104HalfEEEvPT_", ["ops::add", "add", "ops::add<c10::Half>"]),
    ],
)
def test_names(symbol, spellings):
    assert known.spellings(symbol) == (*spellings, symbol)


def test_known_kernels_and_libraries():
    assert known.passes("_ZN5flash43flash_bwd_dq_dk_dv_loop_seqk_parallel_kernelIiEEvT_")
    assert known.passes("_ZN7cutlass13device_kernelIN5flash16FlashAttnBwdSm90IiEEEEvT_")
    assert not known.passes("_ZN7cutlass13device_kernelIN5other4GemmIiEEEEvT_")
    assert not known.passes("_ZN4mmcv29roi_pool_backward_kernel_implIfEEvPT_")
    assert known.is_covered("/env/site-packages/torch/lib/libnew.so")
    assert known.is_covered("/opt/conda/lib/libcudnn_ops.so.9.1")
    assert not known.is_covered("/env/site-packages/torch_scatter/_scatter_cuda.so")
    assert not known.is_covered("/home/ada/torch/build/ops.so")

"""The libraries that rows are derived for, and the parts of each that are left alone."""

from dataclasses import dataclass

# No library's tests, programs, servers or fetchers of data are imported or run.
NEVER = (
    r"\.(tests?|testing|test_\w+|\w+_tests?|conftest|setup|examples?|scripts?|cli|commands?|benchmarks?|hub|downloader"
    r"|experimental|contrib|externals|distributed|distribute|rpc|multiprocessing|profiler|loggers?|onnx)(\.|$)"
    r"|\.(fetch_\w+|\w*(download|daemon|server)\w*|\w*_pretrained\w*|push_to_\w+|\w+_(from|to)_(hub|hf|url)\w*)$"
)


@dataclass(frozen=True)
class Subject:
    module: str
    arrays: str = "numpy"  # Whose arrays it takes.
    skip: str = ""  # A pattern for the submodules and names that are left alone, after `module.`.
    versions: str = ""  # The rows hold only for these, because it drew in another way before.
    extras: tuple[tuple[str, str], ...] = ()  # Further modules, each with the name that programs know it by.
    shared: str = ""  # A `RandomState` that it makes from entropy as it loads.
    python_stream: str = "random"  # Its name for Python's `random`.


_TF_KERAS = "keras._tf_keras.keras"
SUBJECTS = {
    subject.module: subject
    for subject in (
        Subject("accelerate", "torch", r"launchers|tracking|test_utils|utils\.(launch|megatron_lm|deepspeed)"),
        Subject("albumentations", skip="check_version|core.hub_mixin", versions=">=1.4.21"),
        Subject("datasets", skip=r"io|packaged_modules|load|inspect|builder|search|filesystems|load_dataset\w*",
                extras=(("datasets.distributed", "datasets.distributed"),)),
        Subject("diffusers", "torch", r"(modular_)?pipelines|loaders|quantizers|utils\.(dummy|testing|remote)\w*"),
        Subject("gensim", skip=r"corpora\.wikicorpus|\w+\.(\w+_(dispatcher|worker)|word2vec_standalone)"),
        Subject("gymnasium", skip=r"envs\.(mujoco|box2d|phys2d|tabular)|utils\.(play|env_checker|performance)",
                versions=">=0.26"),
        Subject("imblearn", skip="keras|tensorflow|utils.estimator_checks"),
        Subject("jax", skip=r"collect_profile|tools|extend|interpreters|example_libraries|lib"),
        Subject("keras", skip=r"src|api|applications|datasets|distribution|wrappers", versions=">=3",
                python_stream="keras", extras=((f"{_TF_KERAS}.preprocessing", "keras.preprocessing"),)),
        Subject("kornia", "torch", r"transpiler|io|models|to_\w+"),
        Subject("lightgbm", skip="dask|plotting"),
        Subject("lightning", "torch", r"\w+\.(demos|strategies|plugins|serve|profilers|accelerators)"),
        Subject("monai", "torch", r"apps|auto3dseg|bundle|fl|handlers|engines|config",
                shared="monai.transforms.Randomizable.R"),
        Subject("networkx", skip=r"drawing\.nx_\w+|draw(_\w+)?|display"),
        Subject("numpy", skip=r"f2py|distutils|core|ctypeslib|typing"),
        Subject("optuna", skip=r"integration|storages|artifacts|visualization"),
        Subject("pandas", skip=r"io|plotting|compat|util|read_\w+"),
        Subject("peft", "torch"),
        Subject("polars", skip=r"io|catalog|ml|(read|scan)_\w+"),
        Subject("scipy", skip="datasets|io", versions=">=1.15"),
        Subject("sklearn", skip=r"utils\.estimator_checks"),
        Subject("stable_baselines3", "torch", r"common\.env_checker"),
        Subject("timm", "torch", r"data\.(readers|dataset_factory)|models\.(layers|factory|helpers|registry|features)"),
        Subject("torch", "torch",
                r"ao|quantization|quantized|nn\.(quantized|quantizable|qat|intrinsic)|fx|jit|export|compiler|package"
                r"|cuda|xpu|mps|mtia|cpu|accelerator|backends|monitor|numa|library|overrides|ops|classes|nativert"
                r"|autograd|func|compile|serialization|storage|utils\.(?!data\b)\w+"),
        Subject("torch_geometric", "torch", r"datasets|graphgym|llm|profile|io|visualization"),
        Subject("torchdata", "torch"),
        Subject("torchmetrics", "torch",
                r"(?i:(\w+\.)*\w*(multimodal|video|bert|infolm|dnsmos|nisqa|arniqa|lpip|dists|deep_?image|perceptual"
                r"|fid|frechet)\w*)"),
        Subject("torchvision", "torch", r"datasets\.(?!samplers\b)\w+|io|models\.quantization", versions=">=0.8"),
        Subject("transformers", "torch",
                r"models|pipelines?|integrations|quantizers|utils|kernels|generation\.continuous_batching|convert\w+"),
        Subject("trl", "torch", r"extras|generation|skills"),
        Subject("xgboost", skip="dask|spark|federated|tracker|collective|plotting"),
    )
}  # fmt: skip
